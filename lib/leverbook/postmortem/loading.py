"""Load other people's pickles as plain data, without running any code."""

from __future__ import annotations

import io
import json
import pickle
import pickletools
import resource
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import psutil

from leverbook.errors import InputError
from leverbook.runs import Frame, read_pieces
from leverbook.text.gunzip import GZIP_ERRORS

MAX_DUMP_BYTES = 2 * 2**30
# What loading may allocate for each byte of the file. Real snapshots take 5 to 15.
MAX_MEMORY_RATIO = 60
MAX_FRAMES = 300
_SPARE_BYTES = 2**28
_PICKLE_MARKS = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


class _AsksForCode(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _AsksForCode(f"{module:.60}.{name:.60}")


def is_pickle(head: bytes) -> bool:
    if head.startswith(_PICKLE_MARKS):
        return True
    # The oldest protocols have no mark, and look like text.
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):
        opcodes = islice(pickletools.genops(head[:4096]), 5)
        return head[:1] in b"(c}]" and len(list(opcodes)) == 5
    return False


def load_plain(path: Path) -> Any:
    """Return the containers, strings and numbers in a pickle or JSON file, gzipped or not."""
    data = _read(path)
    try:
        with _memory_limit(_SPARE_BYTES + MAX_MEMORY_RATIO * len(data)):
            return _PlainUnpickler(io.BytesIO(data)).load() if is_pickle(data) else json.loads(data)
    except _AsksForCode as error:
        raise InputError(
            f"{path}: is refused, because loading it would run code ({error}). PyTorch's dumps "
            "and snapshots hold plain data only; give one of those."
        ) from None
    except Exception as error:
        # A damaged pickle can raise nearly anything.
        raise damaged(path, error) from None


def damaged(path: Path, error: Exception) -> InputError:
    reason = f"{str(error) or type(error).__name__:.120}"
    return InputError(f"{path}: is cut off or damaged ({reason}); copy or record it again.")


def _read(path: Path) -> bytes:
    too_large = InputError(
        f"{path}: holds over {MAX_DUMP_BYTES >> 30} GiB; record it again with fewer entries."
    )
    if path.stat().st_size > MAX_DUMP_BYTES:
        raise too_large
    data = io.BytesIO()
    try:
        for piece in read_pieces(path):
            if data.tell() + data.write(piece) > MAX_DUMP_BYTES:
                raise too_large
    except GZIP_ERRORS as error:
        raise damaged(path, error) from None
    return data.getvalue()


@contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    """One wrong byte in a pickle can ask for tens of gigabytes, which `pickle` then fills."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    wanted = psutil.Process().memory_info().vms + more_bytes
    is_settable = psutil.LINUX and (soft == resource.RLIM_INFINITY or wanted < soft)
    if is_settable:
        resource.setrlimit(resource.RLIMIT_AS, (wanted, hard))
    try:
        yield
    finally:
        if is_settable:
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


class _StoredFrame(msgspec.Struct):
    filename: str = "??"
    line: int = 0
    name: str = ""


def read_frames(stored: Any) -> tuple[Frame, ...]:
    """Return a stack as PyTorch stores it, innermost first."""
    if isinstance(stored, list | tuple):
        stored = stored[:MAX_FRAMES]
    frames = msgspec.convert(stored or [], list[_StoredFrame])
    return tuple(Frame(frame.filename, frame.line, frame.name) for frame in frames)


class StackCache:
    """Reads each stack once. A pickle shares its frames among thousands of entries."""

    def __init__(self) -> None:
        self._by_identity: dict[tuple[int, ...], tuple[Frame, ...]] = {}

    def read(self, stored: Any) -> tuple[Frame, ...]:
        if not isinstance(stored, list):
            return read_frames(stored)
        key = tuple(map(id, stored[:MAX_FRAMES]))
        if key not in self._by_identity:
            self._by_identity[key] = read_frames(stored)
        return self._by_identity[key]
