"""Text to tokens. Line ends that continue a statement are dropped here."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from einsmith.language.source import (
    MAX_NESTING,
    MAX_STATEMENTS,
    MAX_TOKENS,
    TOO_DEEP,
    ProgramText,
    Span,
)

KEYWORDS = frozenset({"where", "in", "and", "or", "not", "if", "else"})

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_EXPONENT = rf"[eE][+-]?{_DIGITS}"
_TOKEN = re.compile(
    rf"""
      (?P<space>   [^\S\r\n]+ | [\ufeff\u200b\u2060] | \#[^\r\n]* | \\[ \t]*(?:\r\n|\r|\n) )
    | (?P<line>    [\r\n] )
    | (?P<number>  0[xX][0-9a-fA-F_]+ | 0[bB][01_]+ | 0[oO][0-7_]+
                 | (?: {_DIGITS} (?: \.{_DIGITS} | \.(?={_EXPONENT}) | \.(?!\w) )? | \.{_DIGITS} )
                   (?:{_EXPONENT})? )
    | (?P<name>    [^\W\d]\w* )
    | (?P<string>  `[^`\r\n]*` | "[^"\r\n]*" | '[^'\r\n]*' )
    | (?P<symbol>  \*\* | // | << | >> | \.\.\. | [-+*/&|<>=!]= | [-+*/%&|^~<>=!.,;:@()\[\]] )
    """,
    re.VERBOSE,
)
_VALUE_ENDS = ("name", "number", "string", ")", "]")
_CLOSER = {"(": ")", "[": "]"}
_STRAY = {
    **dict.fromkeys("`'\"", "Close the string on the same line."),
    **dict.fromkeys("{}", "Use round brackets. If this is a Python f-string, it lacks its `f`."),
    **dict.fromkeys("\u2018\u2019\u201c\u201d\u00b4", "An editor has curled it: type ' or `."),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "It is a dash: type a plain `-`."),
    **dict.fromkeys("\u00d7\u00b7\u22c5\u2217", "Type `*` for a product."),
    "\u2026": "An editor has joined them: type three dots.",
    "\ufffd": "The file was saved in an encoding that lost this letter.",
    "?": "Write a choice as `a if condition else b`.",
}


@dataclass(frozen=True)
class Token:
    kind: str
    """`number`, `name`, `string`, `end`, or else the symbol or keyword itself."""
    text: str
    span: Span


def tokenize(source: ProgramText, lines_end: bool = True) -> list[Token]:
    """The tokens, with one `end` after each statement: at `;`, and perhaps at a line end."""
    tokens: list[Token] = []
    opened: list[Token] = []
    statements = 0
    for token in _scan(source):
        last = tokens[-1] if tokens else None
        if token.kind == "line":
            if lines_end and last and not opened and last.kind in _VALUE_ENDS:
                tokens.append(Token("end", "", (last.span[1], last.span[1])))
        elif token.kind == ";":
            _require_closed(source, opened)
            if last and last.kind != "end":
                tokens.append(Token("end", ";", token.span))
        else:
            if token.kind in ("where", ".") and last and last.kind == "end" and not last.text:
                tokens.pop()
            _match_brackets(source, token, opened)
            statements += not tokens or tokens[-1].kind == "end"
            tokens.append(token)
            if statements > MAX_STATEMENTS or len(tokens) > MAX_TOKENS:
                most = f"{MAX_STATEMENTS:,} statements, and {MAX_TOKENS:,} words and symbols"
                message = f"a program may have at most {most}"
                raise source.error(token.span, message, "Split it into several ops.")
    _require_closed(source, opened)
    if tokens and tokens[-1].kind != "end":
        tokens.append(Token("end", "", (tokens[-1].span[1], tokens[-1].span[1])))
    return tokens


def _scan(source: ProgramText) -> Iterator[Token]:
    position = 0
    while position < len(source.text):
        match = _TOKEN.match(source.text, position)
        if match is None:
            letter = source.text[position]
            advice = _STRAY.get(letter, "Remove it, or start a comment with `#`.")
            raise source.error((position, position + 1), f"unexpected {letter!r}", advice)
        position, kind = match.end(), str(match.lastgroup)
        # Many scripts write vowels and accents as marks, which `\w` leaves out.
        while kind == "name" and _continues_a_name(source.text[position : position + 1]):
            position += 1
        if kind != "space":
            span = match.start(), position
            text = source.text[slice(*span)]
            yield Token(text if kind == "symbol" or text in KEYWORDS else kind, text, span)


def _continues_a_name(letter: str) -> bool:
    return letter not in ("", "\u00b7") and f"a{letter}".isidentifier()


def _match_brackets(source: ProgramText, token: Token, opened: list[Token]) -> None:
    if token.kind in _CLOSER:
        opened.append(token)
        if len(opened) > MAX_NESTING:
            raise source.error(token.span, *TOO_DEEP)
    elif token.kind in _CLOSER.values():
        if not opened:
            raise source.error(token.span, f"`{token.text}` closes nothing", "Remove it.")
        opener = opened.pop().kind
        if token.kind != _CLOSER[opener]:
            message = f"`{token.text}` does not match the open `{opener}`"
            raise source.error(token.span, message, f"Close that with `{_CLOSER[opener]}` first.")


def _require_closed(source: ProgramText, opened: list[Token]) -> None:
    if opened:
        token = opened[-1]
        message = f"this `{token.text}` is never closed"
        raise source.error(token.span, message, f"Add a `{_CLOSER[token.kind]}`.")
