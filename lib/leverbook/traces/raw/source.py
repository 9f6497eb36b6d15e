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

MAX_TRACE_BYTES = 128 * 2**30
# Real traces shrink 10 to 40 times. The ratio is judged once this much has come out.
MAX_GZIP_RATIO = 200
GZIP_RATIO_FROM_BYTES = 256 * 2**20
_GZIP = b"\x1f\x8b"
_GZIP_STEP_BYTES = 2**16


def read_pieces(path: Path, piece_bytes: int, damage: Counter[str]) -> Iterator[bytes]:
    """Yield the text of `path`, counting what is wrong with its packing in `damage`."""
    pieces = _read_file(path, piece_bytes)
    # Twice, since a download can gzip a gzip file.
    for _ in range(2):
        head, pieces = _peek(pieces)
        if head.startswith(_GZIP):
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
    inflater = isal_zlib.decompressobj(31)
    packed_bytes = unpacked_bytes = 0
    # Small steps, because the output of a step that hits damage is lost.
    steps = (
        p[i : i + _GZIP_STEP_BYTES] for p in pieces for i in range(0, len(p), _GZIP_STEP_BYTES)
    )
    for packed in steps:
        packed_bytes += len(packed)
        while packed:
            if inflater.eof:
                if not (packed := packed.lstrip(b"\0")):
                    break
                inflater = isal_zlib.decompressobj(31)
            try:
                text = inflater.decompress(packed)
            except isal_zlib.error:  # type: ignore[misc]
                damage["gzip"] += 1
                yield from _salvage(path, unpacked_bytes)
                return
            packed = inflater.unused_data if inflater.eof else b""
            unpacked_bytes += len(text)
            if unpacked_bytes > MAX_TRACE_BYTES:
                raise _too_large(path)
            if unpacked_bytes > max(GZIP_RATIO_FROM_BYTES, MAX_GZIP_RATIO * packed_bytes):
                raise InputError(
                    f"{path}: unpacks to over {MAX_GZIP_RATIO} times its size, unlike any trace; "
                    "if it is one, unpack it first."
                )
            yield from (text[i : i + piece_bytes] for i in range(0, len(text), piece_bytes))
    if not inflater.eof:
        damage["gzip"] += 1


def _salvage(path: Path, delivered_bytes: int) -> Iterator[bytes]:
    """Yield what a damaged gzip file holds between `delivered_bytes` and the damage."""
    with suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
        file.seek(delivered_bytes)
        while text := file.read1(512):
            yield text
