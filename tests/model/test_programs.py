"""PyTorch's front end: exported programs, their files, and modules."""

import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.testing import assert_close

import einsmith as es


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16), nn.LayerNorm(16)
        self.qkv, self.head = nn.Linear(16, 48), nn.Linear(16, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, mask):
        x = self.norm(self.embed(ids))
        q, k, v = self.qkv(x).view(*ids.shape, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        hidden = x + F.dropout(y.transpose(1, 2).flatten(2), 0.5, self.training)
        return {"logits": self.head(hidden), "mean": hidden.sum(1) / ids.size(1) ** 0.5}


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(100, 4))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        self.rows.index_copy_(0, self.count + torch.arange(x.size(0)), x)
        self.count += x.size(0)
        return self.rows.sum(0)


def tokens(batch, length):
    return torch.randint(50, (batch, length)), torch.arange(length).expand(batch, -1) != 1


def test_a_file_with_dynamic_sizes(tmp_path):
    module, shape = Block().eval(), {0: Dim("batch", max=8), 1: Dim("length")}
    program = export(module, tokens(2, 5), dynamic_shapes=(shape, shape))
    torch.export.save(program, tmp_path / "block.pt2")
    model = es.model(tmp_path / "block.pt2", dynamic=True)
    assert (model.inputs, model.outputs) == (("ids", "mask"), ("logits", "mean"))
    for sizes in [(3, 6), (4, 9)]:
        ids, mask = tokens(*sizes)
        assert_close(
            model(mask=mask, ids=ids), tuple(module(ids, mask).values()), rtol=1e-4, atol=1e-4
        )
    with pytest.raises(es.ShapeError, match=r"dimension 0 of ids is 9, but .* for 0 to 8"):
        model(*tokens(9, 6))
    with pytest.raises(IndexError):
        model(ids + 50, mask)
    text = es.model(program, target="cuda:sm_90").explain(
        es.Spec("int64", (2, 5)), es.Spec("bool", (2, 5))
    )
    assert "target: cuda:sm_90" in text and "attention" in text


def test_a_module_is_read_once_and_traced_again_for_other_sizes():
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Upsample(None, 2)
    )
    module[1].running_mean.normal_()
    x = torch.randn(2, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    model, other = es.model(module.eval(), x), torch.randn(2, 3, 12, 9)
    wanted, copy = [module(x), module(other)], pickle.loads(pickle.dumps(model))
    module[0].weight.zero_()
    assert_close([model(x), model(other), copy(x)], [*wanted, wanted[0]])
    assert isinstance(model(x.numpy()), np.ndarray)
    with pytest.raises(es.ShapeError, match=r"cannot take input=\[2, 4, 9, 9\]"):
        model(torch.randn(2, 4, 9, 9))
    with torch.enable_grad(), pytest.raises(es.ProgramError, match="records no gradients"):
        model(x.clone().requires_grad_())


@pytest.mark.parametrize("is_functional", [False, True])
def test_buffers_that_change_are_the_models_own_state(is_functional):
    module = Cached()
    program = export(module, (torch.randn(3, 4),), dynamic_shapes=({0: Dim.AUTO},))
    model = es.model(program.run_decompositions() if is_functional else program)
    rows = torch.randn(9, 4)
    for start, stop in [(0, 3), (3, 6), (6, 8)]:
        assert_close(model(rows[start:stop]), rows[:stop].sum(0))
    model.reset()
    assert_close(model(rows[:3]), rows[:3].sum(0))
    assert not module.rows.any()


def test_state_outside_the_buffers_is_not_changed_by_tracing():
    cache = SimpleNamespace(count=torch.tensor(0), totals=torch.zeros(3))

    def step(x):
        cache.count.add_(1)
        cache.totals[1:] += 2
        return x * cache.count + cache.totals.sum()

    model = es.model(Function(step), torch.ones(2))
    assert [model(torch.ones(size))[0] for size in (2, 2, 3)] == [5, 10, 15]
    assert not cache.count and not cache.totals.any()


def test_nested_arguments_constants_and_an_input_that_is_written():
    class Nested(nn.Module):
        def forward(self, pair, Total, scale=1, *, extra):
            Total += pair[0] * scale
            return pair[1].T, None, extra["bias"] + torch.tensor([1.0, 2, 3]), Total.size(0)

    a, b, total, bias = torch.randn(3), torch.randn(2, 3), torch.zeros(6), torch.randn(3)
    model = es.model(Nested(), [a, b], torch.zeros(3), 2, extra={"bias": bias})
    found = model([a, b], total[::2], 2, extra={"bias": bias})
    assert_close(found, (b.T, bias + torch.tensor([1, 2, 3]), torch.tensor(3)))
    model([a, b], Total=total[::2], extra={"bias": bias})
    model(a, b, total[::2], bias)
    assert_close(total[::2], 6 * a)
    with pytest.raises(es.ShapeError, match="scale was traced as 2, so it cannot be 3"):
        model([a, b], total[::2], 3, extra={"bias": bias})


def test_writes_to_slices_of_a_result_and_of_the_state():
    def function(state, x):
        y = x.clone()
        y[:, ::2] += 1
        y[1:, 1::2][:, -1] = x[1:, 0].sin()
        y[:, 1:][0] = 7
        state[::2, 1:3] += y[:2, :2]
        return y, state * 1

    kept, expected = torch.zeros(4, 4), torch.zeros(4, 4)
    model = es.model(Function(partial(function, kept)), torch.ones(3, 4))
    for x in map(torch.randn, [(3, 4), (5, 7)]):
        assert_close(model(x), function(expected, x))


def test_operators_that_torch_compile_leaves_to_aten():
    def function(table, ids, image, grid):
        starts = torch.tensor([0, 2, 2, 5])
        filled = torch.empty_like(table.T)
        filled[:] = table.T
        return (
            F.embedding_bag(ids, table, starts, mode="mean", padding_idx=1),
            F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=ids * 0.5),
            F.embedding_bag(ids[:5], table, starts, mode="sum", include_last_offset=True),
            F.grid_sample(image, grid, align_corners=False),
            torch.empty(2, 3).fill_(2) + filled[:2, :3],
        )

    given = torch.randn(4, 3), torch.tensor([3, 1, 0, 0, 2, 1, 3]), torch.randn(1, 2, 4, 5)
    given += (torch.randn(1, 3, 3, 2),)
    assert_close(es.model(Function(function), *given)(*given), function(*given))


def test_a_module_may_call_ops(tmp_path):
    scan = es.op("h[B, T] = decay * h[B, T - 1].pad(0) + x[B, T] * count")
    tally = es.op("totals[ids[B], T] +=. x[B, T]", inputs=["totals", "ids", "x"])

    def function(x):
        h = scan(decay=0.5, x=scan(decay=-0.25, x=x.sin(), count=1), count=x.size(0))
        totals = tally(x.new_ones(2, x.size(1)), torch.arange(x.size(0)) % 2, h)
        return es.einsum("at,bt->ab", totals, x) + 1

    model = es.model(Function(function), torch.ones(3, 9), dynamic=True)
    loaded = es.load(model.export(tmp_path, torch.ones(3, 9)))
    for x in map(torch.randn, [(3, 9), (4, 21)]):
        assert_close([model(x), loaded(x)], [function(x)] * 2, rtol=1e-4, atol=1e-4)


def test_the_sizes_that_an_op_ties_are_checked(tmp_path):
    add, x = es.op("y[I] = a[I] + b[I]"), torch.ones(4)
    loaded = es.load(es.model(Function(add), x, x, dynamic=True).export(tmp_path, x, x))
    assert_close(loaded(torch.ones(7), torch.arange(7.0)), torch.arange(7.0) + 1)
    with pytest.raises(es.ShapeError, match="cannot take"):
        loaded(torch.ones(7), x)


def test_a_branch_on_a_size_is_guarded(tmp_path):
    module = Function(lambda x: x + 1 if x.size(0) % 2 else x[:2] - 1)
    model = es.model(module, torch.randn(4), dynamic=True)
    for x in map(torch.randn, (4, 5, 6)):
        assert_close(model(x), module(x))
    torch.export.save(export(module, (x,), dynamic_shapes=[({0: Dim.AUTO},)]), tmp_path / "f.pt2")
    with pytest.raises(es.ShapeError, match="cannot take"):
        es.model(tmp_path / "f.pt2")(torch.randn(5))


def test_sizes_that_the_weights_fix_are_not_left_to_run_time():
    text = es.model(nn.Linear(8, 4), torch.ones(3, 8), dynamic=True).explain(torch.ones(3, 8))
    assert "inputs: input=float32[input_0,8]" in text


def test_an_export_takes_each_length_up_to_a_tables_own(tmp_path):
    table = torch.randn(1, 40)
    module = Function(lambda x: x + table[:, : x.size(1)])
    loaded = es.load(
        es.model(module, torch.ones(2, 5), dynamic=True).export(tmp_path, torch.ones(2, 5))
    )
    for x in map(torch.randn, [(1, 1), (3, 1), (1, 39), (3, 40)]):
        assert_close(loaded(x), module(x))
    with pytest.raises(es.ShapeError, match="cannot take"):
        loaded(torch.ones(2, 41))


def test_an_export_refuses_the_size_at_which_a_rank_changes(tmp_path):
    model = es.model(Function(lambda x: -x.squeeze()), torch.ones(3, 2), dynamic={"args_0": [0]})
    loaded = es.load(model.export(tmp_path, torch.ones(3, 2)))
    assert (loaded(torch.ones(2, 2)).shape, model(torch.ones(1, 2)).shape) == ((2, 2), (2,))
    with pytest.raises(es.ShapeError, match="cannot take"):
        loaded(torch.ones(1, 2))


def test_all_that_is_lacking_is_refused_in_one_message():
    def function(x, z):
        kept = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        return torch.linalg.eigvalsh(x), x.nonzero(), F.dropout(kept), z * z

    with pytest.raises(es.ProgramError) as refusal:
        es.model(Function(function), torch.randn(3, 3), torch.randn(2, dtype=torch.complex64))
    for part in ("aten._linalg_eigh", "aten.nonzero", "cond", "eval() mode", "type complex64"):
        assert part in str(refusal.value)


def test_what_is_no_model_is_refused(tmp_path):
    torch.export.save(export(nn.Linear(2, 2), (torch.ones(2),)), tmp_path / "whole.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "whole.pt2").read_bytes()[:-200])
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt2")
    for arguments, message in [
        ([tmp_path / "cut.pt2"], "is truncated"),
        ([tmp_path / "weights.pt2"], "is not from torch.export.save"),
        ([tmp_path / "absent.onnx"], "cannot read .* No such file"),
        ([tmp_path / "whole.pt2", torch.ones(2)], "only an nn.Module takes examples"),
        ([nn.Linear(2, 2)], "needs examples"),
        ([nn.Linear(2, 2), torch.ones(3)], "torch.export cannot trace Linear"),
        ([nn.Linear(2, 2, device="meta"), torch.ones(2, device="meta")], "weight has no data"),
        ([len], "not builtin_function"),
    ]:
        with pytest.raises(es.ProgramError, match=message):
            es.model(*arguments)
