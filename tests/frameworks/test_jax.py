"""Ops in JAX, against the same functions in `jax.numpy`."""

import os
import sys
from functools import partial
from types import SimpleNamespace

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from jax.test_util import check_grads

import einsmith as es

jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 2)
random = np.random.default_rng(0)
LAYER = es.op("p[..., N] +=! x[..., K] * w[N, K]; y[..., N] = tanh(p[..., N]) * a")


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def ours(x, w):
    return LAYER(x, w, 1.5)


def theirs(x, w):
    return jnp.tanh(x @ w.T) * 1.5


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(random.standard_normal(shape), dtype)


def loss(f):
    return lambda x, w: jnp.square(f(x, w)).sum()


def assert_close(got, wanted, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert isinstance(a, jax.Array) and (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


TRANSFORMS = {
    "call": lambda f, x, w: f(x, w),
    "vmap": lambda f, x, w: jax.vmap(f, (1, None), 1)(x.T, w),
    "nested vmap": lambda f, x, w: jax.vmap(jax.vmap(f, (0, None)), (None, 0))(x, w[:, None]),
    "empty": lambda f, x, w: f(x[:0], w),
    "grad": lambda f, x, w: jax.grad(loss(f), (0, 1))(x, w),
    "per-sample gradients": lambda f, x, w: jax.vmap(jax.grad(loss(f), 1), (0, None))(x, w),
    "grad of vmap": lambda f, x, w: jax.grad(loss(jax.vmap(f, (0, None))), 1)(x, w),
    "grad of grad": lambda f, x, w: jax.grad(loss(jax.grad(loss(f))))(x, w),
    "jvp": lambda f, x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.sin(w))),
    "jacrev of jacfwd": lambda f, x, w: jax.jacrev(jax.jacfwd(loss(f)))(x[0], w),
    "hessian": lambda f, x, w: jax.hessian(loss(f))(x[0], w),
    "checkpoint": lambda f, x, w: jax.grad(loss(jax.checkpoint(f)), 1)(x, w),
    "grad of scan": lambda f, x, w: jax.grad(
        lambda w: jax.lax.scan(lambda h, row: (f(h + row, w), None), x[0], x)[0].sum()
    )(w),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_and_their_nestings(name):
    x, w = normal(5, 4), normal(4, 4) / 2
    wanted = jax.jit(partial(TRANSFORMS[name], theirs))(x, w)
    assert_close(jax.jit(partial(TRANSFORMS[name], ours))(x, w), wanted)


def test_outside_jit_too():
    x, w = normal(5, 4), normal(4, 4) / 2
    for name in ("call", "vmap", "grad"):
        assert_close(TRANSFORMS[name](ours, x, w), TRANSFORMS[name](theirs, x, w))
    assert_close(ours(x, np.asarray(w)), theirs(x, w))
    assert_close(ours(x, SimpleNamespace(__jax_array__=lambda: w)), theirs(x, w))


def test_a_compiled_call_copies_nothing_and_runs_no_python():
    x, w = normal(5, 4), normal(4, 4)
    compiled = jax.jit(ours).lower(x, w).compile()
    text = compiled.as_text()
    assert text.count('custom_call_target="einsmith_') == 1
    assert "callback" not in text and " copy(" not in text
    jax.block_until_ready(compiled(x, w))
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    jax.block_until_ready(compiled(x, w))
    sys.setprofile(None)
    assert files and not any(name.startswith(es.__path__[0]) for name in files)


def test_narrow_floats_and_wide_integers():
    x, w = normal(64, 64, dtype=jnp.bfloat16), normal(64, 64, dtype=jnp.bfloat16) / 8
    assert_close(ours(x, w), theirs(x, w), 0.03)
    assert "bfloat16[64,64]" in LAYER.explain(x, w, 1.5)
    op = es.op("i[I] argmax=! x[I, J]; s[] +=! i[I] - 99", outputs=["i", "s"])
    assert_close(jax.jit(op)(x), (x.argmax(1), (x.argmax(1) - 99).sum()))
    with pytest.raises(es.ShapeError, match="jax_enable_x64"):
        es.op("y[I, J] = x[I, J].cast('float64')")(x)


def test_gradients_in_float64_with_a_recurrence_and_a_workspace():
    op = es.op("h[T, I] +=! tanh(h[T - 1, J].pad(1)) * w[I, J] + x[T, I]; y[I] >=! h[T, I]")
    with jax.enable_x64(True):
        arrays = normal(3, 3, dtype=jnp.float64), normal(4, 3, dtype=jnp.float64)
        check_grads(lambda w, x: op(jnp.asarray(w), x), arrays, order=1, eps=1e-6)


def test_scalars_are_constants_or_traced():
    op = es.op("y[I] = x[I] * k if uniform(seed, I) > 0.5 or all else 0 where I in n")
    x = normal(9, dtype=jnp.bfloat16)

    def f(k, seed, n=8):
        return op(x=x, k=k, seed=seed, all=False, n=n)

    wanted = [op(x=np.asarray(x), k=2.0, seed=seed, all=False, n=8) for seed in (0, 1, 2**40)]
    assert_close([f(2.0, 0), jax.jit(f)(2.0, 1), f(2.0, 2**40)], wanted, 0)
    assert_close(jax.vmap(f, (None, 0))(2.0, jnp.arange(2)), np.stack(wanted[:2]), 0)
    assert_close(jax.grad(lambda k: f(k, 0).sum())(2.0), np.float32(wanted[0]).sum() / 2, 0.02)
    assert isinstance(op(x=np.asarray(x), k=jnp.float32(2), seed=0, all=True, n=8), np.ndarray)
    with pytest.raises(es.ShapeError, match="n sets an extent"):
        jax.jit(f)(2.0, 0, 8)


def test_a_scatter_gives_a_new_array():
    op, h, x = es.op("h[i[K]] +=. x[K]"), normal(3), normal(4)
    i, before = jnp.asarray(random.integers(0, 3, (2, 4))), np.array(h)
    wanted = jax.vmap(lambda i: h.at[i].add(x))(i)
    assert_close(jax.vmap(op, (None, 0, None))(h, i, x), wanted)
    assert_close(op(h, i[0], x), wanted[0])
    np.testing.assert_array_equal(h, before)
    with pytest.raises(es.ShapeError, match="update of h would be lost"):
        es.op("h[I] +=. 1; y[] +=! h[I]")(h)


def test_errors(device):
    gather, x = es.op("y[I] = x[i[I]]"), normal(4)
    with pytest.raises(IndexError, match="out of range"):
        for _ in range(1 + (device == "gpu")):  # a GPU reports at the next call
            jax.block_until_ready(gather(x, jnp.array([1, 4])))
    with pytest.raises(IndexError if device == "gpu" else jax.errors.JaxRuntimeError):
        jax.block_until_ready(jax.jit(gather)(x, jnp.array([1, 4])))
        es.synchronize()
    assert_close(gather(x, jnp.array([1, 3])), x[1::2])
    for call, message in [
        (lambda: jax.jit(ours)(x, normal(2, 3)), "extent 4"),
        (lambda: LAYER(x, normal(2, 4), 1, out=x[:2]), "out="),
        (lambda: ours(x, [1.0]), "w must be a JAX or NumPy array"),
        (lambda: ours(x * 1j, x), "complex"),
    ]:
        with pytest.raises(es.ShapeError, match=message):
            call()


def test_einsum_dynamic_sizes_and_a_linear_transpose():
    a, b = normal(6, 4), normal(4, 4)
    product = partial(es.einsum, "ij,jk->ik")
    assert_close(jax.linear_transpose(lambda a: product(a, b), a)(a), a @ b.T)
    op = es.op("c[M, N] +=! a[M, K] * b[K, N]", dynamic={"a": [0]})
    lowered = [jax.jit(op).lower(a[:rows], b) for rows in (6, 3)]
    assert len({each.as_text().partition("@einsmith_")[2][:64] for each in lowered}) == 1
    assert_close(lowered[1].compile()(a[:3], b), a[:3] @ b)


def test_each_device_runs_its_shard():
    x, w, rows = normal(10, 4), normal(4, 4) / 2, PartitionSpec("rows")
    mesh = Mesh(jax.devices("cpu"), "rows")
    f = jax.shard_map(ours, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)
    assert_close(jax.jit(jax.grad(loss(f), 1))(x, w), jax.grad(loss(theirs), 1)(x, w))


def test_a_tuning_s_winner_and_an_export(device, tmp_path):
    op, x = es.op("y[J] +=! x[I, J] * 3", target={"gpu": "cuda"}.get(device)), normal(33, 40)
    op(x)
    op.tune(x, trials=1, in_process=True)
    assert_close(op(x), x.sum(0) * 3)
    loaded = es.load(op.export(tmp_path, x))
    assert_close(loaded(x), x.sum(0) * 3)
    with pytest.raises(es.ProgramError, match="outside jit"):
        jax.jit(loaded)(x)


def test_subnormals_are_kept_on_every_thread():
    x = np.full(1 << 18, 1e-40, np.float32)
    np.testing.assert_array_equal(jax.jit(es.op("y[I] = x[I] * 3"))(x), x * 3)


def test_an_op_for_another_target_goes_through_the_host():
    op, x = es.op("y[I] = x[I] * 2", target="cuda:interpreter"), normal(4)
    assert_close(jax.jit(op)(x), x * 2)
