"""The traces of one job: which files they are, and which rank each one is."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.hardware import Gpu
from leverbook.parallel import Executor
from leverbook.traces.raw import NotATrace, Scan
from leverbook.traces.summary import Summary, summarize

MAX_FOLDER_DEPTH = 4
EXPORT_MARK = '"leverbookExport": 1'
# TensorBoard's handler names each capture after its worker and the time.
_CAPTURE_TIME = re.compile(r"\.\d{10,}\.pt\.trace\.json(\.gz)?$")
_RANK_IN_NAME = re.compile(r"(?:rank|worker|(?<![a-z])r)[-_=]?(\d{1,7})(?!\d)|^(\d{1,7})\.", re.I)
_LOOKS_LIKE_TRACE = re.compile(r"\.json(\.gz)?(\.tmp)?$|\.(gz|zip|tar|tgz|xz|zst|bz2)$", re.I)
_RANKS_NAMED = 4


@dataclass
class Recording:
    """The summaries of a job's ranks, in order of rank."""

    summaries: list[Summary] = field(default_factory=list)
    # Why each other file was left out.
    skipped: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.summaries)

    @property
    def has_gpu(self) -> bool:
        return any(summary.timeline is not None for summary in self.summaries)

    @property
    def judged(self) -> list[Summary]:
        """The ranks that can carry a verdict."""
        has_gpu = self.has_gpu
        return [s for s in self.summaries if not s.withheld and (s.timeline is not None) == has_gpu]

    @property
    def shown(self) -> list[Summary]:
        """The ranks that the tables average over: the judged, if there are any."""
        has_gpu = self.has_gpu
        return self.judged or [s for s in self.summaries if (s.timeline is not None) == has_gpu]

    @property
    def world_size(self) -> int:
        return max([len(self), *(summary.world_size or 0 for summary in self.summaries)])

    @property
    def step_time_s(self) -> float | None:
        steps = [summary.step_ms for summary in self.shown if summary.step_ms]
        return sum(steps) / len(steps) / 1e3 if steps else None

    @property
    def withheld(self) -> str | None:
        """Why there is no verdict, if there are traces and none can carry one."""
        return None if self.judged else next((s.withheld for s in self.shown), None)

    def rank(self, number: int) -> Summary:
        for summary in self.summaries:
            if summary.rank == number:
                return summary
        known = ", ".join(str(summary.rank) for summary in self.summaries[:16])
        raise InputError(f"There is no trace of rank {number}; choose among {known}.")

    def files(self) -> pd.DataFrame:
        """Return each file that was met, and what became of it."""
        judged = {summary.rank for summary in self.judged}
        rows: list[tuple[object, ...]] = [
            (
                _readable(s.path.name),
                s.rank,
                s.host,
                "used" if s.rank in judged else f"no verdict: {s.withheld or 'no GPU events'}",
            )
            for s in self.summaries
        ]
        rows += [
            (_readable(path.name), None, None, f"skipped: {why}")
            for path, why in self.skipped.items()
        ]
        return pd.DataFrame(rows, columns=["file", "rank", "host", "status"]).astype(
            {"rank": "Int64"}
        )


def read_recording(
    source: PathLike | Sequence[PathLike],
    comm_kernels: Sequence[str] = (),
    gpu: Gpu | None = None,
    executor: Executor | None = None,
    hosts: Mapping[int, str] | None = None,
) -> Recording:
    """Summarize a trace, a folder of them or a list. `hosts` fills in what traces do not say."""
    recording = Recording()
    if isinstance(source, str) or not isinstance(source, Sequence):
        place = Path(source).expanduser().absolute()
        paths = _find_traces(place, recording) if place.is_dir() else [place]
    else:
        paths = [Path(path).absolute() for path in source]
    summarize_one = partial(summarize, comm_kernels=tuple(comm_kernels), gpu=gpu)
    results = (executor or Executor()).map(summarize_one, paths, "Reading traces")
    refusals = {p: r for p, r in zip(paths, results, strict=True) if isinstance(r, InputError)}
    summaries = [result for result in results if isinstance(result, Summary)]
    if refusals and not summaries:
        raise InputError(str(next(iter(refusals.values()))))
    for path, refusal in refusals.items():
        _skip(recording, path, refusal)
    recording.summaries = _one_per_rank(summaries, recording)
    for summary in recording.summaries:
        summary.host = summary.host or (hosts or {}).get(summary.rank)
    recording.warnings += _merged_warnings(recording.summaries)
    if len({(s.world_size, s.device.name) for s in recording.shown if s.world_size}) > 1:
        recording.warnings.append(
            "The traces differ in world size or GPU model, so they may not be of one job."
        )
    recording.warnings = [_readable(warning) for warning in recording.warnings]
    return recording


def _readable(text: str) -> str:
    """A file's name need not be UTF-8, but a table's or a page's text must be."""
    return text.encode(errors="replace").decode()


def is_export(path: Path) -> bool:
    """Tell an aligned export from a rank's own trace; raise if the file is neither."""
    return EXPORT_MARK.encode() in Scan(path, dict).check_start()


def _natural(path: Path) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _find_traces(folder: Path, recording: Recording) -> list[Path]:
    """Recognise traces by content, in the folder or at the first depth below that has any."""
    level, first_refusal = [folder], None
    for _ in range(MAX_FOLDER_DEPTH):
        entries = sorted((e for f in level for e in f.glob("*") if e.name[0] != "."), key=_natural)
        traces = []
        for path in (entry for entry in entries if not entry.is_dir()):
            try:
                if is_export(path):
                    raise NotATrace(f"{path}: was written by leverbook export")
                traces.append(path)
            except InputError as refusal:
                _skip(recording, path, refusal)
                if _LOOKS_LIKE_TRACE.search(path.name):
                    first_refusal = first_refusal or refusal
        if traces:
            return traces
        level = [entry for entry in entries if entry.is_dir()]
    if first_refusal:
        raise InputError(f"{folder} holds no usable trace: {first_refusal}")
    raise InputError(
        f"{folder}: holds no PyTorch profiler trace; name the folder that the profiler wrote to."
    )


def _skip(recording: Recording, path: Path, refusal: InputError) -> None:
    why = str(refusal).removeprefix(f"{path}: ")
    recording.skipped[path] = why.partition(";")[0]
    if _LOOKS_LIKE_TRACE.search(path.name):
        why = why.partition(";")[0] + "." if isinstance(refusal, NotATrace) else why
        recording.warnings.append(f"Skipped {path.name}: {why}")


def _one_per_rank(summaries: list[Summary], recording: Recording) -> list[Summary]:
    if len(summaries) > 1:
        summaries = _with_guessed_ranks(summaries, recording)

    def worth(summary: Summary) -> tuple[bool, bool, int, int, int]:
        has_gpu = summary.timeline is not None
        return (
            has_gpu,
            not summary.withheld,
            len(summary.steps),
            len(summary.work),
            summary.origin_ns,
        )

    kept = []
    for rank, rivals in itertools.groupby(
        sorted(summaries, key=lambda s: s.rank), lambda s: s.rank
    ):
        best, *others = sorted(rivals, key=worth, reverse=True)
        kept.append(best)
        for other in others:
            recording.skipped[other.path] = f"another capture of rank {rank}"
            recording.warnings.append(
                f"{other.path.name} is also rank {rank} and was skipped for the fuller or later "
                f"{best.path.name}; analyze it on its own to see it."
            )
    return kept


def _with_guessed_ranks(summaries: list[Summary], recording: Recording) -> list[Summary]:
    declared = [summary for summary in summaries if summary.rank_is_declared]
    unranked = [summary for summary in summaries if not summary.rank_is_declared]
    taken = {summary.rank for summary in declared}
    if declared and len(taken) == declared[0].world_size:
        for summary in unranked:
            why = "records no rank, and every rank of the job has a trace"
            recording.skipped[summary.path] = why
            recording.warnings.append(f"Skipped {summary.path.name}: it {why}.")
        return declared
    workers = [_CAPTURE_TIME.sub("", str(summary.path)) for summary in unranked]
    ranks: dict[str, int] = {}
    for worker, summary in zip(workers, unranked, strict=True):
        found = _RANK_IN_NAME.search(summary.path.name) or _RANK_IN_NAME.search(
            summary.path.parent.name
        )
        if found and (rank := int(found[1] or found[2])) not in taken:
            ranks[worker] = rank
            taken.add(rank)
    free = (rank for rank in itertools.count() if rank not in taken)
    for worker, summary in zip(workers, unranked, strict=True):
        summary.rank = ranks[worker] = ranks[worker] if worker in ranks else next(free)
    if unranked:
        guesses = ", ".join(f"{s.path.name} as rank {s.rank}" for s in unranked[:_RANKS_NAMED])
        recording.warnings.append(
            f"{len(unranked)} of the traces record no rank, so it was guessed from the file's name "
            f"or order: {guesses}{', and so on' if len(unranked) > _RANKS_NAMED else ''}."
        )
    return summaries


def _merged_warnings(summaries: list[Summary]) -> list[str]:
    """Say once what holds for many files, whatever the figures in each."""
    alike: dict[str, list[tuple[str, str]]] = {}
    for summary in summaries:
        for warning in summary.warnings:
            text = warning.removeprefix(f"{summary.path.name}: ")
            alike.setdefault(re.sub(r"\d[\d,.]*", "#", text), []).append((summary.path.name, text))
    merged = []
    for cases in alike.values():
        if len(cases) > 1 and (len(cases) > _RANKS_NAMED or len({text for _, text in cases}) == 1):
            others = cases[1][0] if len(cases) == 2 else f"{len(cases) - 1:,} more files"
            merged.append(f"{cases[0][0]} (and likewise {others}): {cases[0][1]}")
        else:
            merged += [f"{name}: {text}" for name, text in cases]
    return merged
