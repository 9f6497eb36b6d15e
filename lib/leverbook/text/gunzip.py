"""Unpack gzip in pieces, also a file that was cut off or that holds several members."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from isal import isal_zlib

from leverbook.errors import InputError

GZIP_MARK = b"\x1f\x8b"
# What `inflate` raises for a file that is cut off, and for one that is damaged.
GZIP_ERRORS: tuple[type[Exception], ...] = (EOFError, isal_zlib.error)  # type: ignore[assignment]
# Real traces and logs shrink 10 to 40 times. The ratio is judged once this much has come out.
MAX_GZIP_RATIO = 200
GZIP_RATIO_FROM_BYTES = 256 * 2**20
_GZIP_FORMAT = 31
# Small, because the output of a step that hits damage is lost.
_STEP_BYTES = 2**16


def inflate(pieces: Iterable[bytes], source: object) -> Iterator[bytes]:
    """Yield all that can be unpacked; then raise EOFError if it was cut off.

    Damage raises `isal_zlib.error`. Not `igzip.open`, which drops its last text in both cases.
    """
    inflater = isal_zlib.decompressobj(_GZIP_FORMAT)
    packed_bytes = unpacked_bytes = 0
    for packed in (p[i : i + _STEP_BYTES] for p in pieces for i in range(0, len(p), _STEP_BYTES)):
        packed_bytes += len(packed)
        while packed := packed.lstrip(b"\0") if inflater.eof else packed:
            if inflater.eof:
                inflater = isal_zlib.decompressobj(_GZIP_FORMAT)
            text = inflater.decompress(packed)
            packed = inflater.unused_data if inflater.eof else b""
            unpacked_bytes += len(text)
            if unpacked_bytes > max(GZIP_RATIO_FROM_BYTES, MAX_GZIP_RATIO * packed_bytes):
                raise InputError(
                    f"{source}: unpacks to over {MAX_GZIP_RATIO} times its size, unlike any "
                    "recording; if it is one, unpack it first."
                )
            yield text
    if not inflater.eof:
        raise EOFError("it is cut off")
