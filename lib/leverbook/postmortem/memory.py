"""What filled a GPU, whether it had to, and which change would make room."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from leverbook.postmortem import memory_kinds as kinds
from leverbook.postmortem.savings import savings
from leverbook.postmortem.snapshots import Block, GpuHistory
from leverbook.runs import Frame, user_frame

EXPANDABLE = (
    "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` (`PYTORCH_HIP_ALLOC_CONF` on ROCm)"
)


def size_text(size: float) -> str:
    """Write bytes in the binary units that PyTorch's own messages use."""
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= step:
            return f"{size / step:,.{2 if size < 10 * step else 1}f} {unit}"
    return f"{size:.0f} bytes"


@dataclass(frozen=True)
class Shortage:
    """A request that the allocator could not serve."""

    requested_bytes: int
    device_free_bytes: int | None
    # Held by PyTorch and not in use, yet in no piece large enough.
    cached_bytes: int
    where: Frame | None = None

    @property
    def is_fragmentation(self) -> bool:
        return self.cached_bytes > self.requested_bytes

    @property
    def missing_bytes(self) -> int:
        """How much more the request needed than the driver had left."""
        return max(0, self.requested_bytes - (self.device_free_bytes or 0))

    def describe(self) -> str:
        free = self.device_free_bytes
        text = f"It asked for {size_text(self.requested_bytes)}"
        text += f" at {self.where}" if self.where else ""
        text += "." if free is None else f", with {size_text(free)} free."
        cached = size_text(self.cached_bytes)
        if self.is_fragmentation:
            return f"{text} This is fragmentation: {cached} was reserved and unused, in pieces."
        return (
            f"{text} This is true need, not fragmentation: only {cached} lay unused in the cache."
        )


@dataclass(frozen=True)
class Growth:
    bytes_per_step: int
    steps: int
    where: Frame | None


class Memory:
    """The GPU of a snapshot that ran out of memory, or else its fullest."""

    def __init__(self, path: Path, rank: int | None, gpus: list[GpuHistory]) -> None:
        self.path, self.rank = path, rank
        self.gpu = max(gpus, key=lambda gpu: (bool(gpu.failures), max(gpu.allocated)))
        self.peaks = {gpu.device: max(gpu.allocated) for gpu in gpus if gpu.has_history}
        self.peak_bytes = max(self.gpu.allocated)

    @cached_property
    def _step_starts(self) -> list[int]:
        return kinds.classify(self.gpu)

    @cached_property
    def at_peak(self) -> list[Block]:
        """The blocks in use at the peak, or at the dump if there is no history."""
        _ = self._step_starts
        return self.gpu.alive(self.gpu.peak_entry)

    @cached_property
    def shortage(self) -> Shortage | None:
        if not self.gpu.failures:
            return None
        failure = self.gpu.failures[-1]
        cached = max(0, self.gpu.reserved[failure.entry] - self.gpu.allocated[failure.entry])
        where = user_frame(kinds.python_frames(failure.frames))
        return Shortage(failure.requested_bytes, failure.device_free_bytes, cached, where)

    def by_kind(self) -> pd.DataFrame:
        """Return the `bytes` and `share` of each `kind` at the peak, largest first."""
        return self._sum(lambda block: (block.kind,), ["kind"])

    def by_line(self) -> pd.DataFrame:
        """Return the same for each line of the user's code, as `where` and `kind`."""
        return self._sum(
            lambda block: (str(kinds.site(block.frames) or ""), block.kind), ["where", "kind"]
        )

    def _sum(self, key: Any, columns: list[str]) -> pd.DataFrame:
        rows = [(*key(block), block.size) for block in self.at_peak]
        table = pd.DataFrame(rows, columns=[*columns, "size"]).groupby(columns)["size"]
        table = table.agg(bytes="sum", blocks="count").reset_index()
        table["share"] = table["bytes"] / max(1, table["bytes"].sum())
        return table.sort_values("bytes", ascending=False, ignore_index=True)

    def timeline(self, points: int = 300) -> pd.DataFrame:
        """Return the bytes of each kind, and `reserved`, at the fullest moment of each stretch."""
        _ = self._step_starts
        gpu = self.gpu
        levels = np.array(gpu.allocated, dtype=float)
        stretches = np.array_split(np.arange(len(levels)), min(points, len(levels)))
        picked = np.array([stretch[levels[stretch].argmax()] for stretch in stretches])
        table = pd.DataFrame({"entry": picked})
        if gpu.times_us and all(gpu.times_us):
            times = np.array([gpu.times_us[0], *gpu.times_us], dtype=float)
            table["seconds"] = (times[picked] - times[0]) / 1e6
        for kind in kinds.KINDS:
            if blocks := [block for block in gpu.blocks if block.kind == kind]:
                table[kind] = gpu.level_of(blocks)[picked]
        return table.assign(reserved=np.array(gpu.reserved, dtype=float)[picked])

    @cached_property
    def growth(self) -> Growth | None:
        """Memory that each step adds and keeps. The first step, which fills state, is left out."""
        starts = self._step_starts[1:]
        rises = [b - a for a, b in pairwise(self.gpu.allocated[start] for start in starts)]
        if len(rises) < 2 or sum(rise > 0 for rise in rises) < 0.8 * len(rises):
            return None
        if sum(rises) < 0.001 * self.peak_bytes:
            return None
        kept: Counter[Frame | None] = Counter()
        for sign, start in ((1, starts[-1]), (-1, starts[0])):
            for block in self.gpu.alive(start - 1):
                kept[kinds.site(block.frames)] += sign * block.size
        where = kept.most_common(1)[0][0] if kept else None
        return Growth(int(median(rises)), len(rises), where)

    def remedies(self, least_share: float = 0.03) -> pd.DataFrame:
        """Return each `change` that would lower the peak, with its `saving_bytes` and `basis`.

        After a failure, `is_enough` says whether the saving covers the request that failed.
        """
        rows = savings(self.gpu, self.at_peak)
        rows = [row for row in rows if row[1] >= max(1, least_share * self.peak_bytes)]
        rows.sort(key=lambda row: -row[1])
        return pd.DataFrame(
            [(*row, self._is_enough(row[1])) for row in [*self._faults(), *rows]],
            columns=["change", "saving_bytes", "basis", "is_enough"],
        )

    def _faults(self) -> list[tuple[str, int, str]]:
        """Return the changes that cost nothing, and so come first."""
        rows = []
        if growth := self.growth:
            what = f"what {growth.where} makes" if growth.where else "tensors"
            change = f"Stop keeping {what} from step to step (detach it, or take .item())"
            basis = f"{size_text(growth.bytes_per_step)} more in each of {growth.steps:,} steps."
            rows.append((change, growth.bytes_per_step * growth.steps, basis))
        if self.shortage and self.shortage.is_fragmentation and not self.gpu.is_expandable:
            rows.append((EXPANDABLE, self.shortage.cached_bytes, "Reserved and unused."))
        return rows

    def _is_enough(self, saving_bytes: int) -> bool | None:
        return saving_bytes >= self.shortage.missing_bytes if self.shortage else None

    def figures(self) -> dict[str, Any]:
        """Return the `memory` field of a result. A peak is None without a history."""
        gpu, shortage, known = self.gpu, self.shortage, self.gpu.has_history
        moment = "peak" if known else "dump"
        figures = {
            "file": self.path,
            "rank": self.rank,
            "device": gpu.device,
            "history_entries": len(gpu.times_us),
            "peak_allocated_bytes": self.peak_bytes if known else None,
            "peak_reserved_bytes": max(gpu.reserved) if known else None,
            "allocated_before_history_bytes": gpu.allocated[0] if known else None,
            "allocated_at_dump_bytes": gpu.allocated[-1],
            "reserved_at_dump_bytes": gpu.reserved[-1],
            "peak_allocated_bytes_by_device": {str(d): peak for d, peak in self.peaks.items()},
            f"bytes_by_kind_at_{moment}": self.by_kind().set_index("kind")["bytes"].to_dict(),
            f"largest_at_{moment}": self._largest(),
            "growth_bytes_per_step": self.growth and self.growth.bytes_per_step,
            "remedies": self.remedies().to_dict("records"),
            "oom": None,
        }
        if shortage:
            figures["oom"] = {
                "requested_bytes": shortage.requested_bytes,
                "device_free_bytes": shortage.device_free_bytes,
                "cached_bytes": shortage.cached_bytes,
                "is_fragmentation": shortage.is_fragmentation,
            }
        return figures

    def _largest(self, count: int = 4) -> list[dict[str, Any]]:
        """Group the peak's blocks by their three innermost frames outside PyTorch."""
        groups = defaultdict(list)
        for block in self.at_peak:
            frames = kinds.python_frames(block.frames)
            outside = [frame for frame in frames if "/torch/" not in frame.file][:3]
            groups[tuple(str(frame).replace(" in ", " ", 1) for frame in outside)].append(
                block.size
            )
        largest = sorted(groups.items(), key=lambda pair: -sum(pair[1]))[:count]
        return [
            {"bytes": sum(s), "blocks": len(s), "largest_block_bytes": max(s), "frames": list(key)}
            for key, s in largest
        ]
