"""Did a run change the workload's folder? Dozens more would then resume from it or overwrite it."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import translate
from pathlib import Path

import psutil

from leverbook.files import read_stored, write_json
from leverbook.loop.ledger import LEDGER

# Caches, and what editors, papermill and the scheduler write while a run is under way.
_HARMLESS = (
    *("__pycache__", "*.pyc", ".cache", "cache", ".*_cache", "torchinductor_*", "torch_extensions"),
    *("torch_compile_debug", ".triton", ".nv", ".miopen", ".git", ".DS_Store", ".nfs*", "*.swp"),
    *("*.ipynb", ".ipynb_checkpoints", "slurm-*.out", "nohup.out"),
    *(".ipython", ".jupyter", ".local", ".config", ".*_history"),
)
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR", "HF_HOME")
_IS_HARMLESS = re.compile("|".join(map(translate, _HARMLESS))).match
# Folders that hold one of these are a campaign or an environment.
_FOREIGN = {LEDGER, "pyvenv.cfg", "conda-meta"}
# The search is breadth first, so a huge data set costs only its own deepest files.
MAX_ENTRIES = 500_000

Files = dict[str, list[int]]


class FolderWatch:
    """A folder's state before a run, kept in `record` so that it outlives a kill.

    `typed` are files that only people change, perhaps while the run waits in a queue.
    """

    def __init__(self, folder: Path, record: Path, typed: Iterable[str] = ()) -> None:
        self._folder, self._record = folder.resolve(), record
        self._typed = {Path(path).resolve() for path in typed}
        if not record.exists():
            logs = _files_being_written()
            write_json(record, {"format": 1, "logs": sorted(logs), "files": self._list(logs)})
        stored = read_stored(record)
        self._logs = set(stored["logs"]) | _files_being_written()
        self._before: Files = stored["files"]

    def changes(self) -> list[str]:
        """Return the files made, changed or removed since."""
        before, now = self._before, self._list(self._logs)
        changed = [name for name in before.keys() | now.keys() if before.get(name) != now.get(name)]
        excused = self._typed | set(map(Path, self._logs))
        return sorted(name for name in changed if (self._folder / name).resolve() not in excused)

    def forget(self) -> None:
        """Have the next watch start from the folder as it is then."""
        self._record.unlink(missing_ok=True)

    def digest(self) -> str:
        """Return a text that changes whenever the folder does."""
        listing = json.dumps(self._list(self._logs), sort_keys=True)
        return hashlib.sha256(listing.encode()).hexdigest()

    def _list(self, logs: set[str]) -> Files:
        files: Files = {}
        caches = {Path(path).resolve() for path in map(os.getenv, _CACHE_VARIABLES) if path}
        waiting, seen = deque([self._folder]), {self._folder, *caches}
        while waiting and len(files) + len(seen) < MAX_ENTRIES:
            folder = waiting.popleft()
            for entry in self._entries(folder):
                with suppress(OSError):
                    if not entry.is_dir():
                        status = entry.stat()
                        name = os.path.relpath(entry.path, self._folder)
                        if entry.path not in logs:
                            files[name] = [status.st_size, status.st_mtime_ns]
                    # Links are followed: checkpoints are often a link to scratch space.
                    elif (real := Path(entry.path).resolve()) not in seen:
                        seen.add(real)
                        waiting.append(Path(entry.path))
        return files

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            return []
        if folder != self._folder and any(entry.name in _FOREIGN for entry in entries):
            return []
        return [entry for entry in entries if not _IS_HARMLESS(entry.name)]


def _files_being_written() -> set[str]:
    """Find where our own output goes, as in `leverbook optimize ... | tee log`."""
    us = psutil.Process()
    family = [us, *us.parents()[:3]]
    for ancestor in family[2:]:
        with suppress(psutil.Error):
            family += [child for child in ancestor.children() if child.name() == "tee"]
    paths: set[str] = set()
    for process in family:
        with suppress(psutil.Error):
            paths |= {
                file.path for file in process.open_files() if getattr(file, "mode", "") != "r"
            }
    return paths
