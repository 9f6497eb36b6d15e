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
    TRAINING_LEVEL,
    Journal,
    Timing,
    profiled_steps,
    read_journals,
    steps_per_epoch,
    time_steps,
)
from leverbook.runs.logs import LogFigures, compile_pattern, read_logs
from leverbook.runs.manifest import MANIFEST, Manifest, parse_manifest
from leverbook.runs.parts import StepBreakdown, step_breakdown
from leverbook.runs.reasons import measurement_warnings, unknown_figures
from leverbook.runs.samples import SampleCount, Witness, check_rate, count_replicas, count_samples
from leverbook.runs.spread import StepSpread, step_spread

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

    @cached_property
    def stepping(self) -> list[Journal]:
        """The journals whose steps the figures come from."""
        journals = [journal for journal in self.journals if journal.ends]
        # The user's own pattern says better what a step is than our fall-back rules.
        is_fall_back = (
            journals and journals[0].level < TRAINING_LEVEL and not self._workload["step"]
        )
        if is_fall_back and self._workload["log_pattern"] and self.from_log.timed_steps:
            return []
        return journals

    @property
    def world_size(self) -> int:
        sizes = [journal.world_size for journal in self.journals]
        return max([*sizes, len(self.stepping)]) or self._workload["ranks"]

    @property
    def replicas(self) -> int | None:
        """How many data-parallel replicas the ranks make up. None where a log hides it."""
        if self.stepping:
            return count_replicas(self.stepping)
        is_pipeline = self.from_log.is_pipelined and self.world_size > 1
        return self.from_log.last_stages if is_pipeline else self.world_size

    @cached_property
    def sample_count(self) -> SampleCount | None:
        """The samples and tokens that were seen to go into the timed steps."""
        return count_samples(self.stepping, self._timing.steps) if self._timing else None

    @property
    def stated_samples_per_step(self) -> float | None:
        """The workload's `samples_per_step`, over all replicas."""
        each = self._workload["samples_per_step"]
        return each and self.replicas and each * self.replicas

    @property
    def samples_per_step(self) -> float | None:
        """Over all replicas. As counted, unless the workload states something else."""
        stated, count = self.stated_samples_per_step, self.sample_count
        return count.samples if count and (not stated or count.is_full_step(stated)) else stated

    @cached_property
    def witness(self) -> Witness | None:
        """The throughput again, from the samples consumed and a clock that ignores the steps."""
        if not (self._timing and self.sample_count and self.samples_per_step):
            return None
        return check_rate(self.sample_count, self.samples_per_step, self._timing)

    @property
    def step_rule(self) -> str | None:
        """What was taken for a step, in words."""
        if self.stepping:
            return self.stepping[0].seen.get("rule", "the optimizer's updates")
        if self.source == "log":
            return "the log's lines" if self._workload["log_pattern"] else "the log's progress bar"
        return None

    @property
    def optimizer_calls_per_step(self) -> float | None:
        first = self.stepping[0] if self.stepping else None
        if first is None or first.optimizer_calls is None:
            return None
        return round(first.optimizer_calls / len(first.ends), 1)

    @property
    def saw_torch(self) -> bool:
        """Whether any process of the job was seen to import PyTorch."""
        return any(journal.events["torch"] or journal.ends for journal in self.journals)

    @property
    def observed(self) -> dict[str, Any]:
        """What the first training process was seen to use, such as `loader_workers`."""
        return next((j.seen["observed"] for j in self.journals if "observed" in j.seen), {})

    @property
    def source(self) -> str | None:
        """Where the timing comes from: "step timer", "log" or None."""
        if self.stepping:
            return "step timer"
        return "log" if self.from_log else None

    @cached_property
    def _timing(self) -> Timing | None:
        return time_steps(self.stepping, self.manifest["schedule"], self._workload["warmup_steps"])

    @cached_property
    def spread(self) -> StepSpread | None:
        """The percentiles of the timed steps, and the slow ones with their causes."""
        return step_spread(self.stepping, self._timing.steps) if self._timing else None

    @cached_property
    def breakdown(self) -> StepBreakdown | None:
        """Where the profiled steps went, by phase, module and line."""
        return step_breakdown(self.stepping)

    @property
    def ran_on_gpu(self) -> bool:
        return any("gpu_name" in journal.seen for journal in self.stepping)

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
        counts = [len(journal.ends) for journal in self.stepping]
        return min(counts) if counts else self.from_log.steps_done

    @property
    def was_stopped(self) -> bool:
        """Whether every rank was stopped because it had done the workload's `steps`."""
        return sum(bool(j.last("end").get("stopped")) for j in self.journals) >= self.world_size

    @cached_property
    def from_log(self) -> LogFigures:
        text, warmup = self._workload["log_pattern"], self._workload["warmup_steps"]
        pattern = text and compile_pattern(text, self.folder / MANIFEST)
        return read_logs(self.logs, pattern or None, warmup, self._workload["ranks"])

    @property
    def steps_per_epoch(self) -> float | None:
        known = self._workload["steps_per_epoch"] or steps_per_epoch(self.stepping)
        # A bar may count micro-batches.
        is_counted = self.sample_count and self.sample_count.has_loader
        return known or (None if is_counted else self.from_log.steps_per_epoch)

    @cached_property
    def _losses(self) -> dict[float, float]:
        trainers = [journal for journal in self.stepping if journal.losses]
        if trainers and not (self._workload["log_pattern"] and self.from_log.losses):
            steps = sorted(set.intersection(*(set(journal.losses) for journal in trainers)))
            done = [step for step in steps if step <= self.steps_done]
            # Not fmean, which raises on infinities of both signs.
            return {step: sum(j.losses[step] for j in trainers) / len(trainers) for step in done}
        printed = self.from_log.losses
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
        tokens = self.sample_count and self.sample_count.tokens
        peak_bytes = max((journal.peak_bytes for journal in self.stepping), default=0)
        return {
            "step_time_s": step_s,
            "samples_per_s": rate,
            "tokens_per_s": tokens / step_s if tokens and step_s else None,
            # It takes a trace's arithmetic and a GPU's peak, which the report brings together.
            "mfu": None,
            "peak_memory_gb": peak_bytes / 2**30 or None,
            "epoch_time_s": step_s and self.steps_per_epoch and step_s * self.steps_per_epoch,
            "final_loss": loss if math.isfinite(loss) else None,
        }

    @property
    def unknown(self) -> dict[str, str]:
        """Why each figure that is None could not be had, and what to set."""
        return unknown_figures(self, has_losses=bool(self._losses or self.from_log.losses))

    @property
    def measurement_warnings(self) -> list[str]:
        """What casts doubt on the figures."""
        return measurement_warnings(self)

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
        phases |= dict.fromkeys(profiled_steps(self.stepping, schedule), "profiled")
        phases |= dict.fromkeys(self._timing.steps if self._timing else [], "timed")
        rows = [
            (journal.rank, step, end, end - journal.ends[step - 2], phases.get(step, "not timed"))
            for journal in self.stepping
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
