"""The traces of one job: which files they are, and which rank each one is."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pandas as pd

from leverbook.errors import InputError
from leverbook.files import PathLike
from leverbook.hardware import Gpu
from leverbook.parallel import Executor
from leverbook.traces.costs import read_op_models
from leverbook.traces.discovery import LOOKS_LIKE_TRACE, find_recordings, without_twins
from leverbook.traces.raw import NotATrace
from leverbook.traces.summary import Summary, summarize_gpus

# TensorBoard's handler names each capture after its worker and the time.
_CAPTURE_TIME = re.compile(r"\.(\d{10,})\.pt\.trace\.json(\.gz)?$")
_RANK_IN_NAME = re.compile(r"(?:rank|worker|(?<![a-z])r)[-_=]?(\d{1,7})(?!\d)|^(\d{1,7})\.", re.I)
_RANKS_NAMED = 4


@dataclass
class Recording:
    """The summaries of a job's ranks, in order of rank."""

    summaries: list[Summary] = field(default_factory=list)
    # Why each other file was left out.
    skipped: dict[Path, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The passes that collected hardware counters, whether or not they are among the ranks.
    counter_runs: list[Summary] = field(default_factory=list)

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
                _readable(_name(s)),
                s.rank,
                s.host,
                "used" if s.rank in judged else f"no verdict: {s.withheld or 'no GPU events'}",
            )
            for s in self.summaries
        ]
        ranked = {summary.path for summary in self.summaries}
        passes = dict.fromkeys(s.path for s in self.counter_runs if s.path not in ranked)
        rows += [(_readable(path.name), None, None, "used for its counters") for path in passes]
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
    op_models: PathLike | None = None,
) -> Recording:
    """Summarize a trace, a folder of them or a list. `hosts` fills in what traces do not say."""
    recording = Recording()
    if isinstance(source, str) or not isinstance(source, Sequence):
        place = Path(source).expanduser().absolute()
        paths = [place]
        if place.is_dir():
            paths, refusals = find_recordings(place)
            for path, refusal in refusals.items():
                _skip(recording, path, refusal)
    else:
        paths = [Path(path).absolute() for path in source]
    paths, twins = without_twins(paths)
    recording.skipped |= twins
    summarize_one = partial(
        summarize_gpus,
        comm_kernels=tuple(comm_kernels),
        gpu=gpu,
        op_models=read_op_models(op_models),
    )
    results = (executor or Executor()).map(summarize_one, paths, "Reading traces")
    refusals = {p: r for p, r in zip(paths, results, strict=True) if isinstance(r, InputError)}
    summaries = [one for result in results if isinstance(result, list) for one in result]
    if refusals and not summaries:
        raise InputError(str(next(iter(refusals.values()))))
    for path, refusal in refusals.items():
        _skip(recording, path, refusal)
    summaries = _without_counter_runs(_one_form_each(summaries, recording), recording)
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


def _name(summary: Summary) -> str:
    gpu_id = summary.source.gpu_id
    return summary.path.name + ("" if gpu_id is None else f" (GPU {gpu_id})")


def _skip(recording: Recording, path: Path, refusal: InputError) -> None:
    why = str(refusal).removeprefix(f"{path}: ")
    recording.skipped[path] = why.partition(";")[0]
    if LOOKS_LIKE_TRACE.search(path.name):
        why = why.partition(";")[0] + "." if isinstance(refusal, NotATrace) else why
        recording.warnings.append(f"Skipped {path.name}: {why}")


def _one_form_each(summaries: list[Summary], recording: Recording) -> list[Summary]:
    """Find by their content the forms of one recording that their names did not give away."""
    first: dict[object, Summary] = {}
    for summary in summaries:
        if summary.source.file_format and summary.timeline is not None:
            figures = (
                summary.launches.get("kernels"),
                *summary.timeline[["span", "busy"]].round(2),
            )
            twin = first.setdefault((summary.source.profiler, *figures), summary)
            if twin.source.file_format != summary.source.file_format:
                recording.skipped[summary.path] = f"the same recording as {twin.path.name}"
    return [summary for summary in summaries if summary.path not in recording.skipped]


def _without_counter_runs(summaries: list[Summary], recording: Recording) -> list[Summary]:
    """Counter passes repeat one job, and are no ranks. Alone, the first stands for them all."""
    recording.counter_runs = [summary for summary in summaries if summary.measured is not None]
    timed = [summary for summary in summaries if summary.measured is None]
    return timed or [summary for summary in summaries if summary.path == summaries[0].path]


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

    captures: dict[int, list[Summary]] = {}
    for summary in sorted(summaries, key=lambda s: s.rank):
        captures.setdefault(summary.rank, []).append(summary)
    # Ranks can only be set side by side within one cycle, so take one that all of them have.
    fewest: list[Summary] = min(captures.values(), key=len, default=[])
    cycle = max(fewest, key=worth, default=None)

    def preference(summary: Summary) -> tuple[object, ...]:
        distance = abs(_captured_at(summary) - _captured_at(cycle)) if cycle else 0
        return *worth(summary)[:2], -distance, *worth(summary)[2:]

    kept = []
    for rank, rivals in captures.items():
        best, *others = sorted(rivals, key=preference, reverse=True)
        kept.append(best)
        for other in others:
            recording.skipped[other.path] = f"another capture of rank {rank}"
            recording.warnings.append(
                f"{other.path.name} is also rank {rank} and was skipped for {best.path.name}, the "
                "fullest or latest capture that all ranks have; analyze it on its own to see it."
            )
    return kept


def _captured_at(summary: Summary) -> int:
    found = _CAPTURE_TIME.search(summary.path.name)
    return int(found[1]) if found else summary.origin_ns


def _worker(summary: Summary) -> str:
    """Name what made a capture, so that its other captures get the same rank."""
    path = summary.path
    # JAX gives each capture a folder named after its time.
    if path.parent.parent.name == "profile":
        path = path.parent.parent / path.name
    return f"{_CAPTURE_TIME.sub('', str(path))} {summary.source.gpu_id}"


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
    workers = [_worker(summary) for summary in unranked]
    gpus_in = Counter(summary.path for summary in summaries)
    ranks: dict[str, int] = {}
    for worker, summary in zip(workers, unranked, strict=True):
        found = _RANK_IN_NAME.search(summary.path.name) or _RANK_IN_NAME.search(
            summary.path.parent.name
        )
        # rocprofv3 starts its files' names with the process id, and JAX with an address.
        if found and found[2] and summary.source.file_format:
            continue
        if (
            found
            and gpus_in[summary.path] == 1
            and (rank := int(found[1] or found[2])) not in taken
        ):
            ranks[worker] = rank
            taken.add(rank)
    free = (rank for rank in itertools.count() if rank not in taken)
    for worker, summary in zip(workers, unranked, strict=True):
        summary.rank = ranks[worker] = ranks[worker] if worker in ranks else next(free)
    if len(gpus_in) == 1:
        if any(str(s.rank) != s.source.gpu_id for s in summaries):
            pairs = ", ".join(f"GPU {s.source.gpu_id} is rank {s.rank}" for s in summaries[:16])
            recording.warnings.append(f"Each GPU that did work has a row of its own: {pairs}.")
    elif unranked:
        guesses = ", ".join(f"{_name(s)} as rank {s.rank}" for s in unranked[:_RANKS_NAMED])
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
    for found in alike.values():
        # A file's GPUs mostly say the same.
        cases = list(dict.fromkeys(found))
        if len(cases) > 1 and len({name for name, _ in cases}) == 1:
            merged.append(f"{cases[0][0]} (and likewise its other GPUs): {cases[0][1]}")
        elif len(cases) > 1 and (
            len(cases) > _RANKS_NAMED or len({text for _, text in cases}) == 1
        ):
            others = cases[1][0] if len(cases) == 2 else f"{len(cases) - 1:,} more files"
            merged.append(f"{cases[0][0]} (and likewise {others}): {cases[0][1]}")
        else:
            merged += [f"{name}: {text}" for name, text in cases]
    return merged
