"""The web page and the OpenAPI page, in headless Chromium."""

import shutil
import signal
from contextlib import closing
from datetime import UTC, datetime

import pytest

from einsmith.service.jobs import Jobs
from einsmith.service.models import Job, JobRequest, Limits, State
from tests.service.clients import CENTRED, PRODUCT, Service, endless
from tests.tune.machines import PATIENCE, Machines

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = "<img src=x onerror='window.ran=1'></pre><script>window.ran=1</script>"
_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture
def page():
    """It fails the test if it meets an error, or asks for anything from another host."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=1000 * PATIENCE)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=_FLAGS)
        page = browser.new_page(
            viewport={"width": 1400, "height": 900}, locale="en-GB", timezone_id="UTC"
        )
        page.set_default_timeout(1000 * PATIENCE)
        errors, requests = [], []
        page.on("pageerror", errors.append)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        browser.close()
    assert [error for error in errors if "status of 404" not in str(error)] == []
    assert [url for url in requests if not url.startswith(("http://127.0.0.1:", "data:"))] == []


@pytest.mark.slow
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


def row_of(page, id):
    return page.locator("#jobs tr", has=page.locator(f"a[href='#{id}']"))


def cancels_sent(page):
    sent = []
    page.on("request", lambda each: each.method == "POST" and sent.append(each.url.split("/")[-2]))
    return sent


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["clicked", "cancelled by another"])
def test_the_panel_stays_with_its_job_when_that_ends(service, page, ending):
    first, second = (service.submit(endless(rows)) for rows in (55, 56))
    title = f"Job {service.job_when(first, lambda job: job['tried'])['number']}"
    sent = cancels_sent(page)
    page.goto(service.url)
    expect(page.locator("#job-title")).to_have_text(title)
    box = page.locator("#cancel").bounding_box()
    if ending == "clicked":
        page.locator("#cancel").dblclick()
    else:
        service.cancel(first)
    expect(row_of(page, second).locator(".state")).to_have_text("running")
    expect(page.locator("#job-facts")).to_contain_text("cancelled")
    expect(page.locator("#job-title")).to_have_text(title)
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    page.locator("#cancel").dispatch_event("click")
    assert set(sent) <= {first} and service.get(f"/jobs/{second}")["state"] == "running"
    service.cancel(second)
    service.ended(second)


@pytest.mark.slow
def test_cancel_is_gone_while_the_address_names_another_job_or_none(service, page):
    running, queued = (service.submit(endless(rows)) for rows in (57, 58))
    sent, cancel = cancels_sent(page), page.locator("#cancel")
    for unknown in ("none", ".", "..", f"{running}/trials", "%"):
        page.goto(f"{service.url}/#{running}")
        expect(cancel).to_be_visible()
        page.goto(f"{service.url}/#{unknown}")
        expect(page.locator("#absent")).to_contain_text(f"There is no job {unknown}.")
        expect(cancel).to_be_hidden()
        cancel.dispatch_event("click")

    row_of(page, running).click()
    expect(cancel).to_be_visible()
    held = []
    page.route(f"**/jobs/{queued}", lambda route: held.append(route))
    with page.expect_request(f"**/jobs/{queued}"):
        row_of(page, queued).click()
    assert cancel.is_hidden() and sent == []
    page.unroute(f"**/jobs/{queued}")
    cancel.click()
    expect(page.locator("#job-facts")).to_contain_text("cancelled")
    assert sent == [queued]
    service.cancel(running)
    service.ended(running)


@pytest.mark.slow
def test_a_hung_service_does_not_look_live(machines, page):
    service = Service(machines.service())
    service.submit(endless(59))
    page.goto(service.url)
    expect(page.locator("#cancel")).to_be_visible()  # so the page has had its first answer
    service.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#trouble")).to_contain_text("does not answer. This page is as of")
        expect(page.locator("#cancel")).to_be_disabled()
    finally:
        service.process.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#cancel")).to_be_enabled()


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """A service with 1,150 ended jobs, one a minute from noon on the first of March 2024."""
    folder, noon = tmp_path_factory.mktemp("crowded"), datetime(2024, 3, 1, 12, tzinfo=UTC)
    fields = {"protocol": "json", "target": "cpu", "device": "", "trials": 1, "seconds": None}
    with closing(Jobs(folder, Limits())) as jobs:
        for n in range(1, 1151):
            job = Job(
                id=f"job{n}x",
                state=State.DONE,
                program=f"{PRODUCT} # {'Größe 100%' if n == 7 else n}",
                arguments=f"a=float32[{n},40]",
                created=noon.timestamp() + 60 * n,
                **fields,
            )
            jobs.add(job, "", JobRequest(program=PRODUCT), "source")
    with Machines(folder) as machines:
        yield Service(machines.service("--state", folder))


@pytest.mark.slow
def test_every_job_is_reached_by_paging_or_by_search(crowded, page):
    page.goto(crowded.url)
    numbers, seen = page.locator("#jobs td:first-child"), []
    for first in range(1150, 0, -100):
        expect(numbers.first).to_have_text(str(first))
        seen += map(int, numbers.all_text_contents())
        if first > 100:
            page.locator("#older").click()
    assert seen == list(range(1150, 0, -1)) and page.locator("#older").is_hidden()
    expect(row_of(page, "job7x").locator("time")).to_have_text("01/03/202412:07:00")
    page.locator("#newer").click()
    expect(numbers.first).to_have_text("150")

    searches = {
        "GRÖSSE": [7],
        "%": [7],
        "#12": [12],
        "a[m float32[31,": [31],
        "job9x": [9],
        "'": [],
    }
    for words, found in searches.items():
        page.fill("#search", "absent")
        expect(numbers).to_have_count(0)
        page.fill("#search", words)
        expect(numbers).to_have_text([str(number) for number in found])
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#job-title")).to_have_text("Job 1150")


@pytest.mark.sampled(2)
@pytest.mark.mostly_slow(4)
@pytest.mark.parametrize("width", [380, 800, 1150, 1400])
def test_a_clicked_job_opens_in_sight(crowded, page, width):
    page.set_viewport_size({"width": width, "height": 600})
    page.goto(crowded.url)
    for _ in range(2):
        row_of(page, "job1148x").locator("a").click()
        expect(page.locator("#job-title")).to_have_text("Job 1148")
        expect(page.locator("#program")).to_be_in_viewport(ratio=1)
        expect(page.locator("#job-dates")).to_have_text("Submitted 02/03/2024, 07:08:00")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.evaluate("scrollTo(0, 0)")
