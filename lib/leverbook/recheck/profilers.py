"""The recheck's view of a recording that another profiler than PyTorch's made."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leverbook.traces.raw import Format, read_records

# What an event's label is made of: its role, name, track and arguments.
Key = tuple[str, str, tuple[str, str], bytes | None]


def read_columns(
    path: Path, file_format: Format, gpu_id: str, steps: Sequence[Sequence[int]]
) -> tuple[list[np.ndarray], list[Key]]:
    """Return one GPU's events as start, end, correlation and label, and the labels.

    `steps` are those that the claims are about, each a start, an end and a thread.
    """
    status = path.stat()
    records, everything = _decoded(path, file_format, (status.st_mtime_ns, status.st_size))
    tables = records.of_gpu(everything, gpu_id)
    gpus = records.working_gpus(everything)
    if not gpus or gpu_id == gpus[-1].id:
        _decoded.cache_clear()
    del tables["frame"]
    names, inputs = list(records.names), list(records.inputs)
    keys: list[Key] = []
    parts = []
    for role, table in tables.items():
        zeros = np.zeros(len(table["start"]), np.int64)
        arguments = table["inputs"] if role == "op" else zeros
        track = table["track"].astype(np.int64)
        code = (track * len(names) + table["name"]) * len(inputs) + arguments
        _, example, label = np.unique(code, return_index=True, return_inverse=True)
        parts.append(
            [table["start"], table["end"], table.get("correlation", zeros), label + len(keys)]
        )
        keys += [
            (
                role,
                # Only the given steps count as steps.
                names[table["name"][row]].replace("ProfilerStep#", "step "),
                ("", str(track[row])),
                b"[%b]" % inputs[arguments[row]].replace(b"\0", b",") if role == "op" else None,
            )
            for row in example
        ]
    start, end, threads = np.array(steps, np.int64).reshape(-1, 3).T
    parts.append([start, end, np.zeros_like(start), len(keys) + np.arange(len(start))])
    keys += [("note", f"ProfilerStep#{n}", ("", str(on)), None) for n, on in enumerate(threads)]
    return [np.concatenate(column) for column in zip(*parts, strict=True)], keys


@functools.lru_cache(1)
def _decoded(path: Path, file_format: Format, version: tuple[int, int]) -> Any:
    """A file's GPUs are rechecked one after another, from one reading."""
    return read_records(path, file_format)
