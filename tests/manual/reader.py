"""Someone who pastes a page's blocks in order, into one folder and one Python session.

| a block | is |
| --- | --- |
| `python` | executed |
| `sh` | run, command by command. One that ends in `&` is a server, and lasts until the page ends |
| `einsmith` | an index program, run on random inputs and checked against the reference |
| `text` | part of what the block before it printed, with `...` for anything |
| one that starts with a comment such as `# mine.toml` | saved as that file, for a later command |
| one that so names a file of the repository | a quotation from it |
"""

import os
import re
import shlex
import subprocess

import pytest
import typer

from einsmith.cli import autort
from einsmith.cli import main as einsmith
from einsmith.cli.antares import main as antares
from einsmith.language.parse import parse
from tests.manual.pages import ROOT

_OUR_COMMANDS = {"einsmith": einsmith.main, "antares": antares.main, "autort": autort.main}
"""These run in this process, where tuning is cut short."""
_READY = r"(?:serving \S+ at|Scheduler at:|has joined) +(\S+)\s"
_ADDRESS = re.compile(r"127\.0\.0\.1:([1-9]\d*)")


class Reader:
    def __init__(self, machines, capfd, is_left_out):
        self._machines = machines
        self._capfd = capfd
        self._is_left_out = is_left_out
        self._names = {"__name__": "__main__"}
        self._printed = ""
        self._addresses = {}
        """By a port that the page names, where its server really listens."""
        self.unused_files = set()

    def follow(self, block):
        if block.language == "text":
            pattern = ".*?".join(map(re.escape, block.text.strip().split("...")))
            assert re.search(pattern, self._printed, re.DOTALL), self._printed
            return
        if block.language == "dump":  # tests/compiler/test_dumps.py compares these
            return
        if block.file:
            self._file(block)
        elif block.language == "python":
            exec(compile(self._readdressed(block.text), block.place, "exec"), self._names)
        elif block.language == "einsmith":
            _run_program(block.text)
        else:
            assert block.language == "sh", f"nothing runs a block of {block.language!r}"
            for command in block.commands:
                self._command(command)
        self._printed = self._capfd.readouterr().out

    def _file(self, block):
        if "/" in block.file:
            quoted = block.text.partition("\n")[2]
            assert quoted in (ROOT / block.file).read_text(encoding="utf-8")
            return
        with open(block.file, "w", encoding="utf-8") as file:
            file.write(block.text)
        self.unused_files.add(block.file)

    def _command(self, command):
        if self._is_left_out(command):
            _check_spelling(command)
            return
        self.unused_files -= {name for name in self.unused_files if name in command}
        command = self._readdressed(command)
        if command.endswith("&"):
            self._start(_words(command.removesuffix("&")))
            return
        variables, (program, *arguments) = _with_variables(_words(command))
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            if program in _OUR_COMMANDS:
                _succeed(_OUR_COMMANDS[program], arguments)
            else:
                subprocess.run([program, *arguments], check=True, stdin=subprocess.DEVNULL)

    def _start(self, words):
        """A server gets a free port in place of the page's, which something else may hold."""
        port = None
        if words[:2] != ["einsmith", "worker"]:
            at = words.index("--port") + 1
            port, words[at] = words[at], "0"
        process = self._machines.start(["-m", *words], _READY)
        self._addresses[port] = _ADDRESS.search(process.address)[0]

    def _readdressed(self, text):
        return _ADDRESS.sub(lambda found: self._addresses[found[1]], text)


def _words(command):
    """As a shell splits them. Brackets outside quotes fail, as they would in zsh."""
    operators = {"&&", "||", "|", ";", "<", ">"} & set(shlex.split(command, comments=True))
    assert not operators, "write one plain command on each line"
    shell = ["bash", "-O", "failglob", "-c", f"printf '%s\\0' {command}"]
    done = subprocess.run(shell, check=True, stdout=subprocess.PIPE)
    return os.fsdecode(done.stdout).split("\0")[:-1]


def _with_variables(words):
    count = next(at for at, word in enumerate(words) if not re.match(r"\w+=", word))
    return dict(word.split("=", 1) for word in words[:count]), words[count:]


def _succeed(main, arguments):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert ending.value.code == 0


def _run_program(text):
    parsed, inputs = parse(text), []
    for name in parsed.arguments:
        value = 2 if name in parsed.scalars else f"float32{[8] * parsed.ranks[name]}"
        inputs += ["-i", f"{name}={value}"]
    _succeed(einsmith.main, ["run", text, *inputs])


def _check_spelling(command):
    """One of ours that cannot run here must still have options that exist."""
    if command.startswith("einsmith "):
        _, name, *arguments = _words(command)
        typer.main.get_command(einsmith.app).commands[name].make_context(name, arguments)
