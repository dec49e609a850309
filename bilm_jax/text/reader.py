"""The one reader of text: bytes in, blocks of lines out."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from bilm_jax.errors import BilmError
from bilm_jax.io.paths import PathLike, locate
from bilm_jax.io.placeholders import HEAD_BYTES, refuse_placeholder

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_CHARACTERS = 32_000_000
MAX_WHOLE_LINES, MAX_WHOLE_CHARACTERS = 10_000_000, 300_000_000
BLOCK_CHARACTERS = 4_000_000

_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
COMPRESSED = b"|".join(_DECOMPRESSORS)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# No valid text decodes to a lone surrogate, so one can mark where the bad bytes were.
_UNDECODABLE = "\udc80"
codecs.register_error("bilm-mark", lambda error: (_UNDECODABLE, error.end))


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    text_field: str = "text"

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise BilmError(
                f"--encoding {self.encoding} is not known. Try utf-8, cp1252, latin-1 or utf-16."
            ) from None


def read_lines(file: IO[bytes], name: str, encoding: str) -> Iterator[list[str]]:
    """Only LF, CRLF and CR end a line. Compression and byte-order marks are told by content."""
    try:
        stream = _buffered(file)
        for magic, decompress in _DECOMPRESSORS.items():
            if re.match(magic, stream.peek(10)):
                stream = _buffered(decompress(stream))
                break
        refuse_placeholder(head := stream.peek(HEAD_BYTES), name)
        if head[257:262] == b"ustar" and b"\0" in head:
            raise BilmError(f"{name} is a tar archive. Unpack it, and name the folder.")
        encoding = next((e for m, e in _BYTE_ORDER_MARKS.items() if head.startswith(m)), encoding)
        yield from _split(io.TextIOWrapper(stream, encoding, "bilm-mark"), name)
    except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise BilmError(f"{name} cannot be read; it may be cut short or damaged: {error}") from None


def read_whole(path: PathLike, encoding: str) -> list[str]:
    """All lines of a file that must fit in memory."""
    blocks, lines, characters = [], 0, 0
    with locate(path).open("rb") as file:
        for block in read_lines(file, str(path), encoding):
            blocks.append("\n".join(block))  # a list of short lines takes many times the memory
            lines, characters = lines + len(block), characters + len(blocks[-1])
            if lines > MAX_WHOLE_LINES or characters > MAX_WHOLE_CHARACTERS:
                raise BilmError(
                    f"{path} is over the limit for a file of this kind: {MAX_WHOLE_LINES:,} lines "
                    f"or {MAX_WHOLE_CHARACTERS:,} characters."
                )
    return [line for block in blocks for line in block.split("\n")]


class _Whole(io.RawIOBase):
    """Fills every read, so that a peek sees enough even when a pipe gives a byte at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _buffered(file: IO[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Whole(file), 1 << 20)


def _split(text: io.TextIOWrapper, name: str) -> Iterator[list[str]]:
    number = 1
    while block := text.read(BLOCK_CHARACTERS):
        block += text.readline(MAX_LINE_CHARACTERS + 1)
        if len(block) >= BLOCK_CHARACTERS and block.isspace():
            raise BilmError(
                f"{name}, from line {number:,}: blank for over {BLOCK_CHARACTERS:,} characters, "
                "which is the limit."
            )
        if "\0" in block:
            raise BilmError(
                f"{name} is a binary file, not text: line {_line_of(block, chr(0), number)} has a "
                "NUL byte. Leave it out, unpack it if it is an archive, or, for UTF-16 without a "
                "byte-order mark, pass --encoding utf-16-le."
            )
        if _UNDECODABLE in block:
            raise BilmError(
                f"{name}, line {_line_of(block, _UNDECODABLE, number)}: not valid {text.encoding}. "
                "Name the file's encoding with --encoding, such as --encoding cp1252."
            )
        # Files joined with `cat` keep their byte-order marks, each at the start of a line.
        block = block.removeprefix("\ufeff").replace("\n\ufeff", "\n")
        lines = block.removesuffix("\n").split("\n")
        number += len(lines)
        if len(lines[-1]) > MAX_LINE_CHARACTERS:
            raise BilmError(
                f"{name}, line {number - 1}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                "characters. Put each sentence or paragraph on a line of its own."
            )
        yield lines


def _line_of(block: str, character: str, first_line: int) -> int:
    return first_line + block.count("\n", 0, block.index(character))
