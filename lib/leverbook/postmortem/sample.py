"""Synthetic dumps in the flight recorder's format, for the default notebook and for tests."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from leverbook.files import cache_folder, replacing


def frame(file: str, line: int, function: str) -> dict[str, Any]:
    return {"filename": file, "line": line, "name": function}


def entry(
    number: int,
    name: str = "nccl:all_reduce",
    group: tuple[str, str] = ("0", "default_pg"),
    size: int = 1024,
    retired: bool = True,
    line: int = 41,
) -> dict[str, Any]:
    """Return one entry of a flight recorder."""
    return {
        "pg_id": int(group[0]),
        "process_group": group,
        "collective_seq_id": number,
        "profiling_name": name,
        "time_created_ns": 10**18 + number * 10**8 + line,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "state": "scheduled",
        "retired": retired,
        "is_p2p": ":send" in name or ":recv" in name,
        "frames": [frame("/job/train.py", line, "train_step")],
    }


def dump(entries: list[dict[str, Any]], groups: dict[str, Sequence[int]]) -> dict[str, Any]:
    """Return a rank's dump. `groups` gives the members of each group by its name."""
    config = {name: {"desc": "", "ranks": str(list(ranks))} for name, ranks in groups.items()}
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}


def sample_folder() -> Path:
    """Return the dumps of a made-up job, where rank 5 of 8 is stuck reading a file."""
    folder = cache_folder("postmortem-sample")
    for rank in range(8):
        pair, entries = (str(1 + rank // 2), "TENSOR_PARALLEL"), []
        for step in range(1, 21):
            if (rank, step) != (5, 20):
                is_done = (rank, step) != (4, 20)
                entries.append(entry(step, "nccl:all_gather", pair, retired=is_done, line=33))
            if step < 20 or rank not in (4, 5):
                entries.append(entry(step, retired=step < 20))
        stack = [frame("/job/train.py", 33 if rank == 4 else 41, "train_step")]
        if rank == 5:
            stack = [
                frame("/job/data.py", 88, "read_shard"),
                frame("/job/train.py", 29, "train_step"),
            ]
        about = {"rank": rank, "world_size": 8, "host": f"node0{1 + rank // 4}", "stack": stack}
        groups: dict[str, Sequence[int]] = {"0": range(8), pair[0]: [rank // 2 * 2, rank | 1]}
        with replacing(folder / f"rank_{rank}") as scratch:
            scratch.write_bytes(pickle.dumps(dump(entries, groups) | {"leverbook": about}))
    return folder
