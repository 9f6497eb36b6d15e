"""Keep parsed traces and summaries under `XDG_CACHE_HOME`, keyed so that none can be stale."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from isal import isal_zlib

from leverbook.files import cache_folder, replacing, shipped
from leverbook.traces.raw.source import MAX_TRACE_BYTES

T = TypeVar("T")

MAX_CACHE_BYTES = 2 * 2**30
_SAMPLES = 128
_PRUNE_FROM_BYTES = 2**20


def identity(path: Path) -> str | None:
    """Return text that changes whenever the file does; None if the file is not one to cache.

    The checksum is there because cluster file systems keep times to the second. It samples a
    large file, which cannot well be written twice in a second with the same size and samples.
    """
    try:
        status = path.stat()
        if not path.is_file() or status.st_size > MAX_TRACE_BYTES:
            return None
        checksum, buffer = 0, memoryview(bytearray(2**18))
        skip = max(status.st_size // _SAMPLES - len(buffer), 0)
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                checksum = isal_zlib.crc32(buffer[:count], checksum)
                file.seek(skip, os.SEEK_CUR)
    except OSError:
        return None
    times = f"{status.st_mtime_ns} {status.st_ctime_ns if skip else ''}"
    return f"{path} {path.absolute()} {status.st_size} {times} {checksum}"


def cached(file_identity: str | None, what: str, compute: Callable[[], T]) -> T:
    """Return the stored value, or compute and store it. A broken cache only costs time."""
    if file_identity is None:
        return compute()
    key = f"{_code_version()} {file_identity} {what}".encode(errors="surrogateescape")
    entry = cache_folder("traces") / hashlib.sha256(key).hexdigest()
    # Unpickling a damaged file can raise nearly anything.
    with suppress(Exception), entry.open("rb") as file:
        # Pickles can run code, so only the user's own are opened.
        if os.fstat(file.fileno()).st_uid == os.getuid():
            value = pickle.load(file)
            os.utime(entry)
            return value
    value = compute()
    with suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(entry) as scratch, scratch.open("wb") as file:
            pickle.dump(value, file, protocol=5)
        if entry.stat().st_size > _PRUNE_FROM_BYTES:
            _prune(entry.parent)
    return value


def _prune(folder: Path) -> None:
    entries = sorted(
        ((entry.stat(), entry) for entry in folder.iterdir()), key=lambda e: -e[0].st_mtime
    )
    total = 0
    for status, entry in entries:
        if (total := total + status.st_size) > MAX_CACHE_BYTES:
            entry.unlink(missing_ok=True)


@functools.cache
def _code_version() -> str:
    digest = hashlib.sha256(f"{np.__version__} {pd.__version__}".encode())
    package = Path(__file__).parent
    data = [package.parent / "hardware" / "peaks.py", shipped("parameters", "gpus.yaml")]
    for source in [*sorted(package.rglob("*.py")), *data]:
        digest.update(source.read_bytes())
    return digest.hexdigest()
