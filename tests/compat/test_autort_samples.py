"""What AutoRT's samples call: its built-in ops, and `download` from a server on loopback."""

import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import einsmith as es
from einsmith.compat import autort

TYPES = pytest.mark.parametrize(
    ("suffix", "dtype"), [("f32", torch.float32), ("f16", torch.float16)]
)


@TYPES
def test_rmsnorm_and_attention(suffix, dtype):
    x, weight = torch.randn(24), torch.randn(24).to(dtype)
    got = getattr(autort.ops, f"rmsnorm_{suffix}")(x, (x * x).sum(), weight, extra=[1 / 24])
    assert_close(got, torch.rms_norm(x, [24], weight.float(), 1e-5).to(dtype))
    q, k, v = torch.randn(3, 8).to(dtype), *torch.randn(2, 5, 3, 8).to(dtype)
    wide = (each.float().transpose(0, 1) for each in (q[None], k, v))
    wanted = torch.nn.functional.scaled_dot_product_attention(*wide, scale=0.25)[:, 0]
    got = getattr(autort.ops, f"attention_{suffix}")(q, k, v, torch.tensor([0.25]))
    assert_close(got, wanted.to(dtype))


@TYPES
def test_rotary_turns_halves_and_rotate_turns_pairs(suffix, dtype):
    x, frequency = torch.randn(3, 2, 4).to(dtype), torch.rand(4).to(dtype)
    turned = torch.complex(*x.float().unbind(1)) * torch.exp(7j * frequency.float())
    out = torch.empty(3, 8, dtype=dtype)
    getattr(autort.ops, f"rotary_{suffix}")(x, frequency.repeat(2), out, extra=[7])
    assert_close(out, torch.cat([turned.real, turned.imag], 1).to(dtype))
    pairs, out = x[0].t().flatten(), out[0]
    getattr(autort.ops, f"rotate_{suffix}")(frequency[None], pairs, out, extra=[7])
    assert_close(out, torch.view_as_real(turned[0]).flatten().to(dtype))


def zipped(**files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.fixture
def server(monkeypatch, tmp_path):
    pages = {"/a": b"first", "/b": b"second", "/cut": b"half"}
    pages |= {"/one": zipped(inner="data"), "/two": zipped(**{"../../x": "1", "y": "2"})}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            made.asked.append(self.path)
            if self.path not in pages:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(pages[self.path]) + 4 * (self.path == "/cut"))
            self.end_headers()
            return self.wfile.write(pages[self.path])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.asked, made.url = [], f"http://127.0.0.1:{made.server_port}"
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


def test_a_file_is_fetched_once_for_each_url_and_stays_in_the_store(server, store_folder):
    paths = [Path(autort.download("../../w.pt", f"{server.url}/{page}")) for page in "aab"]
    assert [path.read_bytes() for path in paths] == [b"first", b"first", b"second"]
    assert server.asked == ["/a", "/b"] and paths[0].name == "w.pt"
    assert all(path.resolve().is_relative_to(store_folder) for path in paths)
    assert Path(autort.download("../../w.pt")) in paths


def test_a_file_that_is_there_is_not_fetched(server):
    Path("mine").write_text("mine")
    assert autort.download("./mine", f"{server.url}/a") == "./mine" and not server.asked


def test_archives(server):
    assert Path(autort.download("x.pt", f"{server.url}/one", is_zip=True)).read_text() == "data"
    folder = Path(autort.download("set", f"{server.url}/two", is_zip=True))
    assert sorted(path.name for path in folder.iterdir()) == ["x", "y"]


@pytest.mark.parametrize(("page", "words"), [("cut", "4 bytes early"), ("no", "404"), ("a", "zip")])
def test_a_failed_download_names_the_cause_and_leaves_nothing(server, page, words):
    with pytest.raises(es.Error, match=words):
        autort.download("w.pt", f"{server.url}/{page}", is_zip=page == "a")
    with pytest.raises(FileNotFoundError):
        autort.download("w.pt")


def test_only_web_addresses_are_fetched(tmp_path):
    with pytest.raises(es.ProgramError, match="http or https"):
        autort.download("absent.pt", (tmp_path / "file").as_uri())
