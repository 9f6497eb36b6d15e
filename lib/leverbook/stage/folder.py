"""Choosing a stage's folder, and keeping a second writer out of it."""

from __future__ import annotations

import errno
import itertools
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

from leverbook.errors import InputError, storage_error
from leverbook.files import (
    PathLike,
    lock_file,
    outputs_folder,
    read_bytes,
    read_stored,
)

if TYPE_CHECKING:
    from filelock import BaseFileLock

LOCK = ".stage.lock"
# How every result.json of ours starts, however much of it was lost.
_RESULT_START = re.compile(rb'\s*(\{\s*("format": *1,\s*"stage": *"(\w+)"|"[\w": ,\s]*$|$)|$)')


def stage_folder(stage: str, out: PathLike | None) -> Path:
    """Create and return the folder `out`, or a new one under `outputs/`."""
    try:
        if not out:
            return _new_folder(stage)
        folder = Path(out).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        with_result = (folder / "result.json").exists()
    except OSError as error:
        raise InputError(
            f"{out or 'outputs'}: cannot be made a folder ({error.strerror}); choose another --out."
        ) from None
    if with_result and (owner := _owner(folder / "result.json")) not in (stage, None):
        raise InputError(f"{out}: already holds the result of '{owner}'; choose another --out.")
    if not os.access(folder, os.W_OK):
        is_read_only = os.statvfs(folder).f_flag & os.ST_RDONLY
        raise InputError(storage_error(errno.EROFS if is_read_only else errno.EACCES, out))
    return folder


def lock_folder(folder: Path) -> BaseFileLock:
    return lock_file(
        folder / LOCK,
        f"{folder}: another process is writing its results here; wait for it, or choose another "
        "--out.",
    )


def _owner(result: Path) -> str | None:
    """Name the stage that wrote a result. None if the file is cut short before it says."""
    if start := _RESULT_START.match(read_bytes(result)):
        return start[3].decode() if start[3] else None
    try:
        return read_stored(result).get("stage")
    except InputError as error:
        if "later release" in str(error):
            raise
        raise InputError(
            f"{result}: is not Leverbook's; move it, or choose another --out."
        ) from None


def _new_folder(stage: str) -> Path:
    name = f"{stage}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = outputs_folder() / (name if attempt == 1 else f"{name}-{attempt}")
        if not folder.exists():
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                continue
    return folder
