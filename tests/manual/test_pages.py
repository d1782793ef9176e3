"""Every code block of the manual runs as written: see reader.py. Exceptions are listed here."""

import re
import tomllib
from importlib.util import find_spec

import pytest

from tests.manual.pages import PAGES, ROOT, blocks_of, prose_of, read
from tests.manual.reader import Reader
from tests.needs import require
from tests.tune.machines import Machines

LEFT_OUT = {
    "pip install ": "an install; .ci/installs and tests/backends/test_plugins.py make some",
    "make demo": "an install; test_examples.py runs its script",
    "make test": "an install, and these tests",
    "einsmith bench --model ": "minutes of Inductor, a GPU or a download; see tests/torch/bench",
    "python examples/smollm/": "a download, and minutes; tests/model runs it on a small model",
    "python -m einsmith.conformance wide": "tests/backends/test_plugins.py runs it",
    "export EINSMITH_TOKEN=": "for the next command",
    "einsmith serve --host 0.0.0.0 ": "other machines could reach it",
    "dask scheduler --protocol tls ": "a cluster; tests/service/soak.py has one on loopback",
    "einsmith worker tls://": "the same cluster",
    "export DASK_DISTRIBUTED__COMM__TLS__": "for that cluster's clients",
    "python -m benchmarks": "minutes of timing, often on a GPU, and it rewrites published results",
    "python -m tests.torch.eager.opinfo ": "an hour; tests/torch/eager/test_opinfo.py runs a share",
    "python -m scripts.check_tensorflow": "an install of TensorFlow",
    "python -m tests.codegen.hopper.sanitize": "a Hopper GPU",
    "python -m tests.language.fuzz ": "tests/language/test_fuzz.py runs a share",
    "python -m tests.onnx.": "minutes each; tests/onnx/test_nodes.py runs shares",
    "python -m tests.programs.fuzz ": "tests/programs/test_random.py runs a share",
    "python -m tests.programs.replay ": "tests/programs/test_replay.py runs a share",
}
"""By how a shell command starts, why it is not run."""

NEEDS = {
    "any-gpu.md": "webgpu",
    "backends.md": "opencl",
    "python.md": "webgpu",
    "service.md": "curl",
    "targets.md": "opencl",
}
"""What a page needs beyond the development set. CI has them."""


def is_left_out(command):
    return command.startswith(tuple(LEFT_OUT))


def left_out_commands():
    blocks = [block for page in PAGES for block in blocks_of(page) if block.language == "sh"]
    return [command for block in blocks for command in block.commands if is_left_out(command)]


def pretend_to_install(project, folder, monkeypatch):
    """What `pip install -e` would leave of a plug-in: its entry points, and its path."""
    groups = tomllib.loads(read(project / "pyproject.toml"))["project"]["entry-points"]
    (info := folder / "site" / "example-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: example\nVersion: 1\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.syspath_prepend(project)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_a_page_runs_as_written(page, new_user, tmp_path, monkeypatch, capfd):
    require(*NEEDS.get(page.name, "").split())
    for project in re.findall(r"^pip install \./(\S+)", read(page), re.MULTILINE):
        pretend_to_install(ROOT / project, tmp_path, monkeypatch)
    with Machines(tmp_path) as machines:
        reader = Reader(machines, capfd, is_left_out)
        for block in blocks_of(page):
            try:
                reader.follow(block)
            except Exception as error:
                error.add_note(f"in the block at {block.place}")
                raise
    assert not reader.unused_files


def test_each_exception_is_still_needed():
    commands = left_out_commands()
    assert [start for start in LEFT_OUT if not any(c.startswith(start) for c in commands)] == []


def test_what_is_left_out_names_modules_and_scripts_that_exist():
    commands = "\n".join(left_out_commands())
    assert [name for name in re.findall(r"python -m (\S+)", commands) if not find_spec(name)] == []
    scripts = re.findall(r"python (\S+\.py)", commands)
    assert [path for path in scripts if not (ROOT / path).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = read(PAGES[0])
    assert [
        page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme
    ] == []
