"""A file is read exactly as it was written, or refused with the cause. Nothing is guessed."""

import codecs
import io
import random

import pytest

import einsmith as es
from einsmith.text import read_text

TEXTS = ["y[I]=x[I]", "größe[I] = x[I] * µ", "# привет\r\nшип[I] = щит[I]", "输出[I] = x[I]\n"]
MARKED = {
    "utf-8": [b"", codecs.BOM_UTF8],
    "utf-16-le": [codecs.BOM_UTF16_LE],
    "utf-16-be": [codecs.BOM_UTF16_BE],
}
OTHERS = ["cp1252", "cp1251", "cp437", "gbk", "shift_jis", "utf-16-le", "utf-16-be", "utf-32"]


def read(data, most_bytes=1000):
    return read_text(io.BytesIO(data), "my.es", most_bytes)


@pytest.mark.parametrize("encoding", MARKED)
def test_unicode_reads_as_it_was_written(encoding):
    chance = random.Random(0)
    points = [*range(32, 0x600), *range(0x4E00, 0x5000), *range(0x1F600, 0x1F640)]
    noise = ["".join(map(chr, chance.choices(points, k=size))) for size in range(100)]
    for text in [*TEXTS, *noise]:
        for mark in MARKED[encoding]:
            assert read(mark + text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", OTHERS)
@pytest.mark.parametrize("text", TEXTS)
def test_another_encoding_is_right_or_refused(text, encoding):
    data = text.encode(encoding, errors="replace")
    starts_in_ascii = text[0].isascii()  # which is how UTF-16 shows without its mark
    if encoding == "utf-32" or (starts_in_ascii if "utf" in encoding else data.isascii()):
        assert read(data) == data.decode(encoding)
    else:
        with pytest.raises(es.Error, match=r"my\.es is not a text file in UTF-8.*Save it as UTF-8"):
            read(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a\n\ngröße".encode("cp1252"), "line 3 is not valid UTF-8, at the byte 0xf6"),
        ("a\nb".encode("utf-16")[:-1], "line 2 is not valid UTF-16"),
        (b"ELF\0\0", "zero bytes"),
        ("é".encode() * 501, "too large: it may have at most 1,000 bytes"),
    ],
    ids=["cp1252", "cut-short", "binary", "large"],
)
def test_a_refusal_names_the_cause(data, cause):
    with pytest.raises(es.Error, match=cause):
        read(data)
