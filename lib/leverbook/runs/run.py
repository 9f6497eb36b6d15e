"""The one reader of a run folder."""

from __future__ import annotations

import glob
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError
from leverbook.files import PathLike, read_stored
from leverbook.runs.evidence import not_in_effect
from leverbook.runs.journals import (
    Journal,
    Timing,
    profiled_steps,
    read_journals,
    steps_per_epoch,
    time_steps,
)
from leverbook.runs.logs import (
    LogFigures,
    compile_pattern,
    log_lines,
    read_known_lines,
    read_pattern,
)
from leverbook.runs.manifest import MANIFEST, Manifest, parse_manifest

if TYPE_CHECKING:
    import pandas as pd


def is_run(path: PathLike) -> bool:
    return Path(path, MANIFEST).is_file() and Path(path, "ranks").is_dir()


def read_run(path: PathLike) -> Run:
    """Read the folder that `launch` filled, finished or not."""
    if not is_run(path):
        raise InputError(f"{path}: is not a run folder; give one that `leverbook launch` made.")
    return Run(Path(path).absolute(), read_stored(Path(path, MANIFEST)))


class Run:
    def __init__(self, folder: Path, manifest: Manifest | Mapping[str, Any]) -> None:
        if not isinstance(manifest, Manifest):
            manifest = parse_manifest(manifest, folder / MANIFEST)
        self.folder, self.manifest = folder, manifest
        self.state, self.failure = manifest.state, manifest.failure
        self.job_id, self.nodes = manifest.job_id, manifest.nodes
        self.started, self.ended = manifest.started, manifest.ended
        self.versions, self.warnings = manifest.versions, manifest.warnings
        self.telemetry_folder = folder / "telemetry"
        self.platform_folder = folder / "platform"
        self._workload: dict[str, Any] = manifest["workload"]

    @cached_property
    def journals(self) -> list[Journal]:
        return read_journals(self.folder)

    @property
    def logs(self) -> list[Path]:
        """Each task's output, in the order of their ranks."""
        paths = [*self.folder.glob("logs/rank-*.log"), *self.folder.glob("logs/output.log")]
        return sorted(paths, key=lambda p: (len(p.name), p.name))

    @property
    def traces(self) -> list[Path]:
        """Our profiler's traces, or failing those, the ones that the workload's `traces` names."""
        if ours := sorted(self.folder.glob("traces/*"), key=lambda p: (len(p.name), p.name)):
            return ours
        return [self.folder / path for path in self.manifest.get("script_traces", [])]

    @property
    def world_size(self) -> int:
        sizes = [journal.last("training").get("world_size", 0) for journal in self.journals]
        return max(sizes, default=0) or self._workload["ranks"]

    @property
    def samples_per_step(self) -> float | None:
        """Over all ranks."""
        per_rank = self._workload["samples_per_step"]
        return per_rank and per_rank * self.world_size

    @property
    def observed(self) -> dict[str, Any]:
        """What the first training process was seen to use, such as `loader_workers`."""
        return next((j.seen["observed"] for j in self.journals if "observed" in j.seen), {})

    @property
    def source(self) -> str | None:
        """Where the timing comes from: "step timer", "log" or None."""
        if any(journal.ends for journal in self.journals):
            return "step timer"
        return "log" if self.from_log else None

    @cached_property
    def _timing(self) -> Timing | None:
        return time_steps(self.journals, self.manifest["schedule"], self._workload["warmup_steps"])

    @property
    def window(self) -> tuple[float, float] | None:
        """The start and end of the timed steps, in seconds since the epoch."""
        return self._timing.window if self._timing else None

    @property
    def timed_steps(self) -> int:
        if self.source == "log":
            return self.from_log.timed_steps
        return len(self._timing.steps) if self._timing else 0

    @property
    def steps_done(self) -> int:
        counts = [len(journal.ends) for journal in self.journals if journal.ends]
        return min(counts) if counts else self.from_log.steps_done

    @property
    def was_stopped(self) -> bool:
        """Whether every rank was stopped because it had done the workload's `steps`."""
        return sum(bool(j.last("end").get("stopped")) for j in self.journals) >= self.world_size

    @cached_property
    def from_log(self) -> LogFigures:
        text, warmup = self._workload["log_pattern"], self._workload["warmup_steps"]
        pattern = text and compile_pattern(text, self.folder / MANIFEST)
        # Most scripts print on the first rank, and pipelined ones on the last.
        for path in dict.fromkeys(self.logs[:1] + self.logs[-1:]):
            lines = log_lines(path)
            if pattern and (figures := read_pattern(lines, pattern, warmup)):
                return figures
            if not pattern and (figures := read_known_lines(lines, warmup)):
                return figures
        return LogFigures()

    @property
    def steps_per_epoch(self) -> float | None:
        seen = steps_per_epoch(self.journals) or self.from_log.steps_per_epoch
        return self._workload["steps_per_epoch"] or seen

    @cached_property
    def _losses(self) -> dict[float, float]:
        trainers = [journal for journal in self.journals if journal.losses]
        printed = self.from_log.losses
        if trainers and not (printed and self._workload["log_pattern"]):
            steps = sorted(set.intersection(*(set(journal.losses) for journal in trainers)))
            done = [step for step in steps if step <= self.steps_done]
            # Not fmean, which raises on infinities of both signs.
            return {step: sum(j.losses[step] for j in trainers) / len(trainers) for step in done}
        if not self.from_log.losses_are_by_epoch:
            return printed
        length = self.steps_per_epoch
        return {epoch * length: loss for epoch, loss in printed.items()} if length else {}

    @cached_property
    def foms(self) -> dict[str, float | None]:
        """The figures of merit. `unknown` says why one is None."""
        step_s, rate, samples = None, None, self.samples_per_step
        if self._timing:
            step_s = self._timing.step_time_s
        elif self.source == "log":
            step_s, rate = self.from_log.step_time_s, self.from_log.samples_per_s
        if rate and samples and not step_s:
            step_s = samples / rate
        if step_s and samples and not rate:
            rate = samples / step_s
        loss = next(reversed((self._losses or self.from_log.losses).values()), math.nan)
        return {
            "step_time_s": step_s,
            "samples_per_s": rate,
            "epoch_time_s": step_s and self.steps_per_epoch and step_s * self.steps_per_epoch,
            "final_loss": loss if math.isfinite(loss) else None,
        }

    @property
    def unknown(self) -> dict[str, str]:
        if not self.source:
            untimed = "no optimizer step was seen, and the log has no lines that Leverbook knows"
        elif self.source == "log":
            untimed = "the log gives no step time after the warm-up"
        else:
            untimed = (
                f"all {self.steps_done} steps went to warm-up or profiling; "
                "run more, lower `warmup_steps`, or add --no-profile"
            )
        is_timed, has_losses = self.foms["step_time_s"], self._losses or self.from_log.losses
        reasons = {
            "step_time_s": untimed,
            "samples_per_s": "the workload has no `samples_per_step`" if is_timed else untimed,
            "epoch_time_s": "no second epoch began, and the workload has no `steps_per_epoch`"
            if is_timed
            else untimed,
            "final_loss": "the last loss is not finite" if has_losses else "no loss was seen",
        }
        return {name: reason for name, reason in reasons.items() if self.foms[name] is None}

    @property
    def losses(self) -> pd.DataFrame:
        """The loss by `step` and by the `samples` seen."""
        table = _table(list(self._losses.items()), ["step", "loss"])
        table.insert(1, "samples", table["step"] * (self.samples_per_step or math.nan))
        return table

    @property
    def epoch_losses(self) -> pd.DataFrame:
        """The `train` and `validation` loss that HydraGNN prints for each `epoch`."""
        figures = self.from_log
        losses = figures.losses if figures.losses_are_by_epoch else {}
        rows = [(n, loss, figures.validation_losses.get(n)) for n, loss in losses.items()]
        return _table(rows, ["epoch", "train", "validation"])

    @property
    def steps(self) -> pd.DataFrame:
        """Each rank's steps, by the host's clock, with their `phase`."""
        columns = ["rank", "step", "end", "seconds", "phase"]
        if self.source == "log":
            seconds = self.from_log.step_seconds
            return _table([(0, n, None, s, "timed") for n, s in seconds.items()], columns)
        schedule = self.manifest["schedule"]
        phases = dict.fromkeys(range(1, self._workload["warmup_steps"] + 1), "warm-up")
        phases |= dict.fromkeys(profiled_steps(self.journals, schedule), "profiled")
        phases |= dict.fromkeys(self._timing.steps if self._timing else [], "timed")
        rows = [
            (journal.rank, step, end, end - journal.ends[step - 2], phases.get(step, "not timed"))
            for journal in self.journals
            for step, end in enumerate(journal.ends[1:], 2)
        ]
        return _table(rows, columns)

    @property
    def ranks(self) -> pd.DataFrame:
        """Where each rank ran. `gpu` is its index on the node."""
        columns = ["host", "local_rank", "gpu", "gpu_pci", "gpu_name"]
        timed = self._timing.steps if self._timing else []
        rows = [
            (
                j.rank,
                *map(j.seen.get, columns),
                len(j.ends),
                j.seconds(timed) / len(timed) if timed and j.ends else None,
            )
            for j in self.journals
        ]
        return _table(rows, ["rank", *columns, "steps", "step_time_s"]).astype({"gpu": "Int64"})

    def not_in_effect(
        self,
        settings: Mapping[str, Any] | None = None,
        env: Mapping[str, Any] | None = None,
        hook: PathLike | None = None,
    ) -> list[str]:
        """Return a sentence for each part of a change that the ranks' own records do not show."""
        return not_in_effect(self._workload, self.journals, settings or {}, env or {}, hook)


def find_script_traces(folder: Path, base: Path, pattern: str, since: float) -> list[str]:
    """Return the files that match and that this run wrote; relative, if they are in its folder."""
    paths = (base / name for name in sorted(glob.glob(pattern, root_dir=base, recursive=True)))
    # File times come from another clock than the job's.
    fresh = [path for path in paths if path.is_file() and path.stat().st_mtime >= since - 5]
    return [str(p.relative_to(folder) if p.is_relative_to(folder) else p) for p in fresh]


def _table(rows: list[Any], columns: list[str]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=columns)
