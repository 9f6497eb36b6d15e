"""Rank every legal layout in closed form, then simulate the finalists."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from leverbook.errors import InputError
from leverbook.planning.calibration import Calibration
from leverbook.planning.job import Job
from leverbook.planning.layouts import AXES, SCHEDULES, V_SCHEDULES, Layout, describe
from leverbook.planning.memory import peak_memory, stage_memory
from leverbook.planning.pipelines import simulated_parts, simulated_timeline
from leverbook.planning.projection import estimate
from leverbook.planning.run_arrays import Runs
from leverbook.planning.space import batches, broken_by, legal_layouts, read_pins
from leverbook.planning.step_time import step_time
from leverbook.planning.tables import COLUMNS, FRACTIONAL
from leverbook.planning.trials import TrialLog

# Layouts that agree on these are variations of one idea, and only the best is a finalist.
FAMILY = ["tp", "pp", "cp", "ep", "schedule"]
MAX_DRAWN_PASSES = 3000


class Search:
    """The trials of one job. They are kept in `history`, from which a later search resumes."""

    def __init__(
        self,
        job: Job,
        calibration: Calibration,
        history: Path,
        pins: Iterable[str] = (),
        memory_margin: float = 0.0,
    ) -> None:
        if not 0 <= memory_margin < 1:
            raise InputError(f"memory_margin is {memory_margin:g}; give a share, such as 0.05.")
        self.job, self.calibration, self.pins = job, calibration, read_pins(pins)
        self.limit_gb = (job.cluster.memory_gb or 0) * (1 - memory_margin)
        constants = [known.constants for known in (calibration, *calibration.by_kind.values())]
        self.history = TrialLog(history, [job.columns, job.cluster, constants])
        self._parts = {
            Layout(**trial["layout"]): trial["parts"]
            for trial in self.history.of_kind("simulation")
        }
        self.resumed = len(self._parts)

    def first_pass(self) -> pd.DataFrame:
        """Return every legal layout with its step time and memory in closed form, fastest first."""
        found = []
        for batch in batches(legal_layouts(self.job, self.pins)):
            for rows, known in self.calibration.split(self.job.rows(batch)):
                r, k = Runs(rows), known.constants
                part = rows[[*AXES, "dp"]].assign(step_time_s=step_time(r, k))
                part["memory_gb"] = peak_memory(r, k)
                found.append(part.assign(memory_high_gb=known.memory_bound(part.memory_gb)))
        table = pd.concat(found).astype({"dp": int})
        table["fits"] = table.memory_high_gb <= self.limit_gb
        tokens = self.job.global_batch * self.job.seq_len / self.job.gpus
        table["tokens_per_s_per_gpu"] = tokens / table.step_time_s
        return table.sort_values(["step_time_s", "memory_gb"], ignore_index=True)

    def finalists(self, first_pass: pd.DataFrame, count: int) -> list[Layout]:
        """Pick the best of the `count` best families that fit, and the best of each schedule.

        If nothing fits, pick the layout that comes nearest.
        """
        if count < 1:
            raise InputError(f"finalists is {count}; give 1 or more.")
        fitting = first_pass[first_pass.fits]
        if fitting.empty:
            fitting = first_pass.nsmallest(1, "memory_gb")
        best = [fitting.drop_duplicates(FAMILY).head(count), fitting.drop_duplicates("schedule")]
        return [layout_of(row) for _, row in pd.concat(best).drop_duplicates().iterrows()]

    def problem(self, layout: Layout) -> str:
        """Return the rule that a layout breaks, or ""."""
        row = self.job.row(layout)
        return row.problem.iloc[0] or broken_by(Runs(row))[0]

    def simulate(self, layouts: Iterable[Layout]) -> pd.DataFrame:
        """Return legal layouts as `project` would, with simulated step times, fastest first."""
        layouts = list(dict.fromkeys(layouts))
        rows = self._rows(layouts)
        seconds = [sum(self.parts(layout).values()) for layout in layouts]
        figures = estimate(rows, self.calibration, pd.Series(seconds))
        figures["fits"] = figures.memory_high_gb <= self.limit_gb
        numbers = [n for n in COLUMNS if rows[n].dtype.kind in "bf" and n not in FRACTIONAL]
        table = rows[COLUMNS].astype(dict.fromkeys(numbers, int)).join(figures)
        table.insert(0, "layout", [describe(row) for _, row in table.iterrows()])
        return table.sort_values(["step_time_s", "memory_gb"], ignore_index=True)

    def parts(self, layout: Layout) -> dict[str, float]:
        """Return the seconds of a step by their cause."""
        if layout not in self._parts:
            rows = self._rows([layout])
            parts = simulated_parts(rows, self.calibration.of_run(rows).constants)
            self.history.add(
                "simulation", layout=layout, step_time_s=sum(parts.values()), parts=parts
            )
            self._parts[layout] = parts
        return self._parts[layout]

    def breakdown(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the `seconds` of each `part` of each `layout` in a table from `simulate`."""
        rows = [
            (row.layout, part, seconds)
            for _, row in table.iterrows()
            for part, seconds in self.parts(layout_of(row)).items()
        ]
        return pd.DataFrame(rows, columns=["layout", "part", "seconds"])

    def memory_by_stage(self, row: pd.Series) -> pd.DataFrame:
        """Return the GiB of each component on each stage, with their sum and its upper bound."""
        rows = self._rows([layout_of(row)])
        known = self.calibration.of_run(rows)
        table = pd.DataFrame(stage_memory(Runs(rows), known.constants))
        total = table.sum(axis=1)
        table = table.assign(total=total, bound=known.memory_bound(total))
        return table.rename_axis("stage").reset_index()

    def schedules(self, row: pd.Series) -> pd.DataFrame:
        """Simulate a layout under each schedule that is legal for it."""
        own, variants = layout_of(row), []
        for schedule in sorted(set(SCHEDULES) - {own.schedule}):
            vpp = (
                2
                if schedule in V_SCHEDULES
                else max(own.vpp, 2)
                if schedule == "interleaved"
                else 1
            )
            # The sizes of the ends were chosen for chunks of one size.
            ends: dict[str, Any] = {} if vpp == own.vpp else {"first_layers": 0, "last_layers": 0}
            variants.append(replace(own, schedule=schedule, vpp=vpp, **ends))  # type: ignore[arg-type]
        table = self.simulate([own, *(layout for layout in variants if not self.problem(layout))])
        parts = [self.parts(layout_of(row)) for _, row in table.iterrows()]
        bubbles = [seconds["bubble"] + seconds["uneven stages"] for seconds in parts]
        return table.assign(bubble=bubbles / table.step_time_s)

    def timeline(self, row: pd.Series) -> pd.DataFrame:
        """Return a step's passes, with its micro-batches cut down to what a chart can show.

        The column `step_microbatches` has the number in a whole step.
        """
        drawable = max(MAX_DRAWN_PASSES // (3 * row.pp * row.vpp * row.pp), 1) * row.pp
        microbatches = min(row.microbatches, max(3 * row.pp, 8), drawable)
        rows = self._rows([layout_of(row)])
        timeline = simulated_timeline(rows, self.calibration.of_run(rows).constants, microbatches)
        return timeline.table().assign(step_microbatches=row.microbatches)

    def own_layout(self) -> tuple[pd.DataFrame | None, list[str]]:
        """Simulate the layout in the model's file, if it has a legal one; else say why not."""
        job = self.job
        if not job.model.layout:
            return None, []
        if problem := self.problem(job.model.layout):
            return None, [
                f"The layout in {job.model.name} is not legal on {job.gpus} GPUs: {problem}."
            ]
        return self.simulate([job.model.layout]), []

    def _rows(self, layouts: list[Layout]) -> pd.DataFrame:
        return self.job.rows(pd.DataFrame(map(asdict, layouts), columns=AXES))


def layout_of(row: pd.Series) -> Layout:
    return Layout(**{axis: type(usual)(row[axis]) for axis, usual in vars(Layout()).items()})
