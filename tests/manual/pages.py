"""The manual's pages, as code blocks and shell commands."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*/*.md"))]

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"(?:#|//) ([\w/]+\.\w+)\n")


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str

    @property
    def file(self):
        """The name in its first line, where that is a comment and holds nothing else."""
        found = _FILE_NAME.match(self.text)
        return found and found[1]

    @property
    def commands(self):
        """A command goes on after a backslash, and inside quotes."""
        found, command = [], ""
        for line in self.text.splitlines(keepends=True):
            command += line
            if not line.endswith("\\\n") and _has_closed_quotes(command):
                found += [command.strip()] if command.strip() else []
                command = ""
        assert not command, f"{self.place}: the last command does not end"
        return found


def _has_closed_quotes(command):
    try:
        shlex.split(command, comments=True)
    except ValueError:
        return False
    return True


def read(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    text = read(page)
    assert 2 * len(_FENCED.findall(text)) == text.count("```"), f"{page.name} has an odd fence"
    return [
        Block(f"{page.name}:{len(text[: found.end(2)].splitlines())}", found[2], found[3])
        for found in _FENCED.finditer(text)
    ]


def prose_of(page):
    return _FENCED.sub("", read(page))
