"""Tensors on the device: memory, views, copies, and what it leaves to the CPU."""

import copy
import gc
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import einsmith as es
import einsmith.torch
from einsmith.compat import autort


def test_factories_and_printing(device, on_device_only):
    x = torch.arange(6.0, device=device).reshape(2, 3)
    assert x.device == device and x[1, 1].item() == 4
    assert repr(x[1]) == f"tensor([3., 4., 5.], device='{device}')"
    assert torch.tensor([[1, 2]], device=device).tolist() == [[1, 2]]
    assert torch.ones(2, device="einsmith").device == device
    assert torch.zeros(0, 3, device=device).sum().item() == 0


def test_views_share_memory_and_copies_keep_what_lies_between(device, on_device_only):
    wanted = torch.arange(24.0).reshape(4, 6)
    x = wanted.to(device)
    for each in (x, wanted):
        each.t()[1::2, 1:].copy_(torch.tensor([-1, -2, -3]))
        each[0].mul_(2)
    assert_close(x.cpu(), wanted)
    assert_close(x.unfold(1, 2, 3).to("cpu", torch.float64), wanted.unfold(1, 2, 3).double())
    assert x.view(torch.int32)[0, 1].item() == wanted.view(torch.int32)[0, 1].item()


def test_deepcopy_save_and_load_keep_sharing(device):
    x = torch.randn(3, 4).to(device)
    file = io.BytesIO()
    torch.save([x, x[1]], file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for whole, row in (copy.deepcopy([x, x[1]]), loaded):
        assert whole.device == device
        assert_close(whole.cpu(), x.cpu())
        row.copy_(torch.zeros(4))
        assert not whole[1].cpu().any() and x[1].cpu().all()
    assert_close(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0], x.cpu())
    assert_close(pickle.loads(pickle.dumps(x)).cpu(), x.cpu())


def test_storages_and_resizing(device):
    x = torch.tensor([1, 2], dtype=torch.uint8, device=device)
    assert x.untyped_storage().clone().tolist() == [1, 2]
    assert x.untyped_storage().new().device == device
    assert torch.UntypedStorage([3, 4], device=device).tolist() == [3, 4]
    with pytest.raises(RuntimeError, match="resize"):
        x.untyped_storage().resize_(100)
    assert x.resize_(3000)[:2].tolist() == [1, 2]
    assert x.set_().shape == (0,)


def test_memory_returns_with_its_last_view(device):
    gc.collect()
    before = torch.einsmith.memory_allocated(device)
    view = torch.arange(1000.0).to(device)[500:]
    gc.collect()
    torch.empty(1000, device=device).copy_(torch.zeros(1000))
    assert view[0].item() == 500 and torch.einsmith.memory_allocated(device) > before
    del view
    assert torch.einsmith.memory_allocated(device) == before


def test_seeds(device, on_device_only):
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append([torch.rand(500, device=device).cpu() for _ in range(2)])
    assert_close(draws[0], draws[1])
    assert not torch.equal(*draws[0]) and not torch.equal(draws[0][0], draws[2][0])
    assert abs(draws[0][0].mean() - 0.5) < 0.06


def test_an_operator_that_we_lack_runs_on_the_cpu_is_counted_and_warns_once():
    device, a = einsmith.torch.device("webgpu"), torch.randn(3, 3) + 3 * torch.eye(3)
    with warnings.catch_warnings(record=True) as caught, einsmith.torch.use() as log:
        warnings.simplefilter("always")
        results = [torch.linalg.matrix_exp(a.to(device)) for _ in range(2)]
    assert [str(each.message).split()[2] for each in caught] == ["linalg_matrix_exp"]
    assert log.fallbacks == {"linalg_matrix_exp": 2} and results[0].device == device
    assert_close(results[0].cpu(), torch.linalg.matrix_exp(a))
    out = torch.empty(0, dtype=torch.complex64, device=device)
    with pytest.warns(UserWarning, match="on the CPU"):
        assert torch.fft.fft(a.to(device), out=out) is out
    assert_close(out.conj().cpu(), torch.fft.fft(a).conj())


def test_bad_calls_are_clear_errors(device):
    with pytest.raises(torch.OutOfMemoryError, match="too large for"):
        torch.empty(2**42, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3).to(device) + torch.ones(3)
    with pytest.raises(RuntimeError, match="size of tensor"):
        torch.ones(3).to(device) + torch.ones(4).to(device)
    torch.ones(3).to(device)[torch.tensor([7]).to(device)]
    with pytest.raises(IndexError):
        torch.accelerator.synchronize()


def test_ops_and_compiled_functions_with_gradients(device, on_device_only):
    values = torch.randn(5)
    for function in (
        es.op("y[I] = sin(x[I] * 2)"),
        torch.compile(lambda x: (x * 2).sin(), backend="einsmith"),
    ):
        x = values.to(device).requires_grad_()
        function(x).backward(torch.ones(5).to(device))
        assert_close(x.grad.cpu(), 2 * (2 * values).cos())


def test_the_cpu_goes_on_as_before(device):
    layer = torch.nn.Linear(3, 2)
    data = torch.utils.data.DataLoader(torch.ones(4, 3), batch_size=4, pin_memory=True)
    layer(next(iter(data))).sum().backward()
    torch.optim.Adam(layer.parameters()).step()
    assert_close(layer.bias.grad, torch.full((2,), 4.0))


def test_autort_takes_a_device_that_its_variable_names(monkeypatch, capsys):
    monkeypatch.setenv("EINSMITH_OPENCL_DEVICE", "o")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert autort.device() == einsmith.torch.device("opencl")
    twice = autort.export(ir="twice[N] = data[N] * 2", inputs=["data=float32[N:64]"])
    x = torch.arange(3.0).to(autort.device())
    with autort.profile():
        y = twice(x * 2)
    assert "aten::mul" in capsys.readouterr().out
    assert y.device == x.device and np.array_equal(y.cpu(), [0, 4, 8])
