"""Find the recordings in a folder by their content, and take each in one form only."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from leverbook.errors import InputError
from leverbook.traces.raw import FORMATS, Format, NotATrace, Scan, files_of, format_of

MAX_FOLDER_DEPTH = 5
EXPORT_MARK = '"leverbookExport": 1'
LOOKS_LIKE_TRACE = re.compile(
    r"\.json(\.gz)?(\.tmp)?$|\.(gz|zip|tar|tgz|xz|zst|bz2|db|rpd|sqlite|pb|nsys-rep)$", re.I
)
_FORM_SUFFIX = re.compile(
    r"(_results\.(db|json)|_(kernel_trace|counter_collection)\.csv|\.sqlite|\.nsys-rep"
    r"|\.xplane\.pb|\.trace\.json)(\.gz)?$"
)
# These hold the traces of a graph's capture, which are read with the trace beside them.
_NOT_RANKS = "capture_traces"


def is_export(path: Path) -> bool:
    """Tell an aligned export from a profiler's own recording; raise if the file is neither."""
    return not format_of(path) and EXPORT_MARK.encode() in Scan(path, dict).check_start()


def find_recordings(folder: Path) -> tuple[list[Path], dict[Path, InputError]]:
    """Return the recordings in a folder, or at the first depth below that has any.

    Also return why each other file that was met is none.
    """
    level, refusals = [folder], {}
    for _ in range(MAX_FOLDER_DEPTH):
        entries = sorted((e for f in level for e in f.glob("*") if e.name[0] != "."), key=_natural)
        found = []
        for path in (entry for entry in entries if not entry.is_dir()):
            try:
                if is_export(path):
                    raise NotATrace(f"{path}: was written by leverbook export")
                found.append(path)
            except InputError as refusal:
                refusals[path] = refusal
        level = [entry for entry in entries if entry.is_dir() and entry.name != _NOT_RANKS]
        if found:
            # rocprofv3 gives each pass of counters a folder.
            patterns = ("*counter_collection.csv*", "*/*counter_collection.csv*")
            passes = [path for f in level for pattern in patterns for path in f.glob(pattern)]
            return found + sorted(passes, key=_natural), refusals
    for path, why in refusals.items():
        if LOOKS_LIKE_TRACE.search(path.name):
            raise InputError(f"{folder} holds no usable trace: {why}")
    raise InputError(
        f"{folder}: holds no PyTorch profiler trace, and no recording of rocprofv3, Nsight Systems "
        "or JAX; name the folder that the profiler wrote to."
    )


def _natural(path: Path) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def without_twins(paths: Sequence[Path]) -> tuple[list[Path], dict[Path, str]]:
    """Keep the best form of each recording. Also return why each other form was left out."""
    formats: dict[Path, Format] = {}
    parts: set[Path] = set()
    for path in paths if len(paths) > 1 else ():
        with suppress(InputError):
            if found := format_of(path):
                formats[path] = found
                parts.update(files_of(path))
    best: dict[tuple[Path, str, str], Path] = {}
    twins = {}

    def preference(path: Path) -> tuple[int, bool]:
        # A kernel trace made with counters on says less than the counters' own file.
        return FORMATS.index(formats[path]), bool(re.search("^perfetto|_kernel_trace", path.name))

    for path in sorted(formats, key=preference):
        key = (path.parent, formats[path].profiler, _FORM_SUFFIX.sub("", path.name))
        if path.name.startswith("perfetto_trace."):
            key = next((known for known in best if known[:2] == key[:2]), key)
        if (kept := best.setdefault(key, path)) != path:
            twins[path] = f"the same recording as {kept.name}"
    return [path for path in paths if path not in twins and path not in parts], twins
