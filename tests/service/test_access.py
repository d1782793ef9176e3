"""Who may use the service, and the options that it starts with."""

import socket
import ssl

import httpx
import pytest

import einsmith as es
from einsmith.cli.main import main
from tests.service.clients import Service, endless, product

TOKEN = "s3cr:et/to ken"


@pytest.mark.slow
def test_a_token_guards_everything_over_https(machines, tmp_path, monkeypatch):
    import trustme

    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    process = machines.service("--tls-cert", pem, "--limit", "queue=2", EINSMITH_TOKEN=TOKEN)
    trust = ssl.create_default_context(cafile=ca)
    service = Service(process, verify=trust, headers={"Authorization": f"Bearer {TOKEN}"})
    assert service.url.startswith("https://")

    with httpx.Client(base_url=service.url, verify=trust, trust_env=False) as stranger:
        for path in ("/", "/page/page.js", "/docs", "/openapi.json", "/api/v1/jobs", "/absent"):
            response = stranger.get(path)
            assert response.status_code == 401 and "Basic" in response.headers["WWW-Authenticate"]
        for wrong in (
            "Bearer",
            f"Bearer {TOKEN}x",
            f"Basic {TOKEN}",
            f"Digest {TOKEN}",
            b"Bearer \xff",
        ):
            assert stranger.get("/", headers={"Authorization": wrong}).status_code == 401
        assert stranger.get("/", auth=(TOKEN, "")).status_code == 401
        assert stranger.post("/api/v1/jobs", json=product()).status_code == 401
        assert stranger.get("/", headers={"STEP": "@"}).text.startswith("[ERROR] ")
        assert stranger.get("/", headers={"STEP": "@"}, auth=("anyone", TOKEN)).text == ""
    assert service.get("/jobs")["jobs"] == []

    op, x = es.op("y[I] = x[I] * 2"), es.Spec("float32", (99,))
    with pytest.raises(es.TargetError, match="certificate verify failed"):
        op.tune(x, server=service.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(ca))
    monkeypatch.delenv("EINSMITH_TOKEN", raising=False)
    with pytest.raises(es.TargetError, match=r"needs its token.*EINSMITH_TOKEN"):
        op.tune(x, server=service.url)
    with pytest.raises(es.ProgramError, match="limit"):
        op.tune(x, trials=10**6, server=service.url.replace("//", "//:s3cr%3Aet%2Fto%20ken@"))

    monkeypatch.setenv("EINSMITH_TOKEN", TOKEN)
    for _ in range(2):
        service.submit(endless(9))
    with pytest.raises(es.TargetError, match="the queue is full: the limit is 2 jobs"):
        op.tune(x, server=service.url)
    assert TOKEN not in process.log.read_text()


def test_with_no_token_other_sites_pages_are_kept_out(service):
    def status(method, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        path = "/jobs" if method == "GET" else "/jobs/none/cancel"
        return service.http.request(method, path, headers=headers).status_code

    hosts = ["localhost:1", "[::1]:1", "rebound.invalid", "127.0.0.1.invalid", "["]
    assert [status("GET", Host=host) for host in hosts] == [200, 200, 403, 403, 403]
    assert status("POST", Origin="http://other.invalid") == 403
    assert status("POST", Sec_Fetch_Site="cross-site") == 403
    assert status("POST", Origin=service.url) == status("POST", Sec_Fetch_Site="same-origin") == 404


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", ""], "needs a token"),
        (["--host", "::"], "needs a token"),
        (["--token", " "], "not empty"),
        (["--limit", "trails=5"], "did you mean 'trials'"),
        (["--limit", "trials=0"], "positive whole number"),
        (["--cluster", "127.0.0.1:1", "--device", "cpu"], "leave out --device"),
        (["--tls-key", "key.pem"], "needs --tls-cert"),
    ],
)
def test_bad_options_are_refused_before_anything_listens(options, message, capsys, monkeypatch):
    monkeypatch.delenv("EINSMITH_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(SystemExit) as ending:
        main(["serve", *options])
    assert ending.value.code == 2 and message in capsys.readouterr().err


def test_what_another_service_holds_is_named(service, capsys):
    state = service.process.log.parent / "store" / "service"
    for options, message in [
        (["--port", service.port], "Address already in use"),
        (["--port", 0, "--state", state], "another service is using it"),
        (["--port", 0, "--backend", "c-ipu"], "Use c-mcpu"),
        (["--port", 0, "--tls-cert", "absent.pem"], "cannot use the certificate absent.pem"),
    ]:
        with pytest.raises(SystemExit) as ending:
            main(["serve", "--host", "127.0.0.1", "--device", "cpu", *map(str, options)])
        assert ending.value.code == 2 and message in capsys.readouterr().err
