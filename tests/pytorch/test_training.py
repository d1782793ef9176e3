import numpy as np

from examples.train_classifier import eager_loss, einsmith_loss, train


def test_the_classifier_follows_eagers_loss_curve():
    ours, theirs = train(einsmith_loss), train(eager_loss)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < ours[0] / 10
