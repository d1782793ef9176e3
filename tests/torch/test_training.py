import re
from pathlib import Path

import numpy as np
import pytest

from examples.train_classifier import eager_loss, einsmith_loss, train


@pytest.mark.slow
def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[2] / "docs" / "guides" / "pytorch.md").read_text()
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert names["backward"].inputs == ("w", "b") and names["w"].grad.shape == (16, 64)


@pytest.mark.slow
def test_the_classifier_follows_eagers_loss_curve():
    ours, theirs = train(einsmith_loss), train(eager_loss)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < ours[0] / 10
