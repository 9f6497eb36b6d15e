"""A trace file as pieces of UTF-8, whether it was gzipped or saved again by an editor."""

from __future__ import annotations

import codecs
import gzip
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isal import isal_zlib

from leverbook.errors import InputError
from leverbook.text.gunzip import GZIP_MARK, inflate

MAX_TRACE_BYTES = 128 * 2**30


def read_pieces(path: Path, piece_bytes: int, damage: Counter[str]) -> Iterator[bytes]:
    """Yield the text of `path`, counting what is wrong with its packing in `damage`."""
    pieces = _read_file(path, piece_bytes)
    # Twice, since a download can gzip a gzip file.
    for _ in range(2):
        head, pieces = _peek(pieces)
        if head.startswith(GZIP_MARK):
            pieces = _gunzip(path, pieces, piece_bytes, damage)
    head, pieces = _peek(pieces)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (text.encode() for text in codecs.iterdecode(pieces, "utf-16", "replace"))
    return pieces


def _peek(pieces: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for piece in pieces:
        head += piece
        if len(head) >= 4:
            break
    return head, itertools.chain([head], pieces)


def _read_file(path: Path, piece_bytes: int) -> Iterator[bytes]:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is not a regular file; name one trace file.")
        if path.stat().st_size > MAX_TRACE_BYTES:
            raise _too_large(path)
        with path.open("rb") as file:
            while piece := file.read(piece_bytes):
                yield piece
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path.") from None


def _too_large(path: Path) -> InputError:
    return InputError(f"{path}: is over {MAX_TRACE_BYTES >> 30} GiB; profile fewer steps.")


def _gunzip(
    path: Path, pieces: Iterator[bytes], piece_bytes: int, damage: Counter[str]
) -> Iterator[bytes]:
    unpacked_bytes = 0
    try:
        for text in inflate(pieces, path):
            unpacked_bytes += len(text)
            if unpacked_bytes > MAX_TRACE_BYTES:
                raise _too_large(path)
            yield from (text[i : i + piece_bytes] for i in range(0, len(text), piece_bytes))
    except isal_zlib.error:  # type: ignore[misc]
        damage["gzip"] += 1
        yield from _salvage(path, unpacked_bytes)
    except EOFError:
        damage["gzip"] += 1


def _salvage(path: Path, delivered_bytes: int) -> Iterator[bytes]:
    """Yield what a damaged gzip file holds between `delivered_bytes` and the damage."""
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
        file.seek(delivered_bytes)
        while text := file.read1(512):
            yield text
