"""Text to tokens. Line ends that continue a statement are dropped here."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from einsmith.language.source import Source, Span

KEYWORDS = frozenset({"where", "in", "and", "or", "not", "if", "else"})

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_EXPONENT = rf"[eE][+-]?{_DIGITS}"
_TOKEN = re.compile(
    rf"""
      (?P<space>   [^\S\r\n]+ | \ufeff | \#[^\r\n]* | \\[ \t]*(?:\r\n|\r|\n) )
    | (?P<line>    [\r\n] )
    | (?P<number>  0[xX][0-9a-fA-F_]+ | 0[bB][01_]+ | 0[oO][0-7_]+
                 | (?: {_DIGITS} (?: \.{_DIGITS} | \.(?={_EXPONENT}) | \.(?!\w) )? | \.{_DIGITS} )
                   (?:{_EXPONENT})? )
    | (?P<name>    [^\W\d]\w* )
    | (?P<string>  `[^`\r\n]*` | "[^"\r\n]*" | '[^'\r\n]*' )
    | (?P<symbol>  \*\* | // | << | >> | [-+*/&|<>=!]= | [-+*/%&|^~<>=!.,;:@()\[\]] )
    """,
    re.VERBOSE,
)
_VALUE_ENDS = ("name", "number", "string", ")", "]")
_CLOSER = {"(": ")", "[": "]"}
_STRAY = {
    **dict.fromkeys("`'\"", "Close the string on the same line."),
    **dict.fromkeys("{}", "Use round brackets. If this is a Python f-string, it lacks its `f`."),
    "?": "Write a choice as `a if condition else b`.",
}


@dataclass(frozen=True)
class Token:
    kind: str
    """`number`, `name`, `string`, `end`, or else the symbol or keyword itself."""
    text: str
    span: Span


def tokenize(source: Source, lines_end: bool = True) -> list[Token]:
    """The tokens, with one `end` after each statement: at `;`, and perhaps at a line end."""
    tokens: list[Token] = []
    opened: list[Token] = []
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
            tokens.append(token)
    _require_closed(source, opened)
    if tokens and tokens[-1].kind != "end":
        tokens.append(Token("end", "", (tokens[-1].span[1], tokens[-1].span[1])))
    return tokens


def _scan(source: Source) -> Iterator[Token]:
    position = 0
    while position < len(source.text):
        match = _TOKEN.match(source.text, position)
        if match is None:
            letter = source.text[position]
            advice = _STRAY.get(letter, "Remove it, or start a comment with `#`.")
            raise source.error((position, position + 1), f"unexpected {letter!r}", advice)
        position, kind, text = match.end(), str(match.lastgroup), match.group()
        if kind != "space":
            yield Token(text if kind == "symbol" or text in KEYWORDS else kind, text, match.span())


def _match_brackets(source: Source, token: Token, opened: list[Token]) -> None:
    if token.kind in _CLOSER:
        opened.append(token)
    elif token.kind in _CLOSER.values():
        if not opened:
            raise source.error(token.span, f"`{token.text}` closes nothing", "Remove it.")
        opener = opened.pop().kind
        if token.kind != _CLOSER[opener]:
            message = f"`{token.text}` does not match the open `{opener}`"
            raise source.error(token.span, message, f"Close that with `{_CLOSER[opener]}` first.")


def _require_closed(source: Source, opened: list[Token]) -> None:
    if opened:
        token = opened[-1]
        message = f"this `{token.text}` is never closed"
        raise source.error(token.span, message, f"Add a `{_CLOSER[token.kind]}`.")
