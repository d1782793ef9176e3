"""The web page and the OpenAPI page, in headless Chromium."""

import shutil

import pytest

from tests.service.clients import CENTRED, endless
from tests.tune.machines import PATIENCE

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = "<img src=x onerror='window.ran=1'></pre><script>window.ran=1</script>"
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page(service):
    """It fails the test if it meets an error, or asks for anything from another host."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=1000 * PATIENCE)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_FLAGS)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(1000 * PATIENCE)
        errors, requests = [], []
        page.on("pageerror", errors.append)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        browser.close()
    assert errors == []
    assert [url for url in requests if not url.startswith((service.url, "data:"))] == []


def test_the_pages_follow_a_job_and_show_its_text_as_text(service, page):
    program = f"# {MARKUP}\n{CENTRED}"
    page.goto(service.url)
    expect(page.locator("#devices")).to_have_text(
        service.get("/service")["devices"][0]["device"]["name"]
    )
    id = service.submit(endless(52, program=program))
    row = page.locator("#jobs tr", has=page.locator(f"a[href='#{id}']"))
    row.click()
    # Until this job is fetched, the pane still holds the last one's curve.
    expect(page.locator("#program")).to_have_text(program)
    expect(row.locator(".state")).to_have_text("running")
    expect(page.locator("#curve circle").nth(2)).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(row.locator(".state")).to_have_text("cancelled")
    expect(page.locator("#records")).to_be_visible()

    job = service.get(f"/jobs/{id}")
    assert page.locator("#program").text_content() == row.locator("a").text_content() == program
    assert page.locator("main img, main script").count() == 0 and not page.evaluate("window.ran")
    assert page.locator("#source").text_content() == service.http.get(f"/jobs/{id}/source").text
    assert page.locator("#curve circle").count() == job["tried"]
    dot = page.locator("#curve circle").nth(job["best_step"] - 1)
    assert page.locator("#curve ellipse").get_attribute("cx") == dot.get_attribute("cx")
    assert page.locator("#curve path.best").get_attribute("d").startswith("M")
    assert row.locator(".progress small").text_content() == f"{job['tried']} of 5000"
    assert row.locator("progress").evaluate("bar => bar.value") == job["progress"]
    number, unit = row.locator(".best").text_content().split()
    shown = float(number) * {"µs": 1e-6, "ms": 1e-3}[unit]
    assert shown == pytest.approx(job["best_seconds"], rel=6e-3)

    page.select_option("#filter", "queued")
    expect(page.locator("#empty")).to_be_visible()

    page.get_by_role("link", name="API").click()
    page.locator("[data-path='/api/v1/service']").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text('"backend": "c-mcpu"')
