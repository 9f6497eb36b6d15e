"""A recording's bytes, gzipped or not, without ever writing beside the user's file."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from leverbook.errors import InputError
from leverbook.traces.raw.source import read_pieces

PIECE_BYTES = 2**20
HEAD_BYTES = 2**16


def read_head(path: Path) -> bytes:
    """Return the first unpacked bytes, by which a format is recognised."""
    head = b""
    for piece in read_pieces(path, 2**13, Counter()):
        if len(head := head + piece) >= HEAD_BYTES:
            break
    return head


def whole_pieces(path: Path) -> Iterator[bytes]:
    """Yield the unpacked bytes, and refuse at their end if the packing was damaged."""
    damage: Counter[str] = Counter()
    yield from read_pieces(path, PIECE_BYTES, damage)
    if damage["gzip"]:
        raise cut_off(path, "its gzip data ends early")


def cut_off(path: Path, sign: str) -> InputError:
    return InputError(
        f"{path}: is cut off or damaged ({sign}); copy it again, or record again and let the "
        "profiler finish writing."
    )


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="leverbook-") as folder:
        yield Path(folder)


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Give the file itself, or a temporary unpacked copy if it is gzipped."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    if not is_gzipped:
        yield path
        return
    with scratch_folder() as folder:
        try:
            with (folder / "unpacked").open("wb") as copy:
                copy.writelines(whole_pieces(path))
        except OSError as error:
            raise InputError(
                f"{path}: cannot be unpacked in {folder.parent} ({error.strerror}); "
                "unpack it yourself, or set TMPDIR to a folder with room."
            ) from None
        yield folder / "unpacked"
