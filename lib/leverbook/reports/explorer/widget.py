"""Controls for picking a run, a rank and a step, with a timeline and a drill-down."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import pandas as pd
from IPython.display import display
from IPython.utils.capture import capture_output

from leverbook.errors import InputError
from leverbook.files import PathLike, cache_folder
from leverbook.reports.analysis.step_timeline import timeline_chart
from leverbook.reports.charts import WIDTH
from leverbook.reports.display import alert, show_chart, show_table
from leverbook.traces import Recording, Summary, TraceViews, load_trace, work_by

LEVELS = ("category", "op", "shape", "kernel")
_CHOICES_SHOWN = 200
_TRACES_KEPT = 4


class Explorer:
    """Display it to get the controls. `timeline()` and `table()` give what they show."""

    def __init__(self, runs: Sequence[PathLike], read: Callable[[Path], Recording]) -> None:
        self._read = lru_cache(maxsize=None)(read)
        self._open = lru_cache(_TRACES_KEPT)(
            lambda path, gpu_id: TraceViews(load_trace(path, gpu_id=gpu_id))
        )
        self._is_adjusting = False
        self._problem: str | None = None
        paths = dict.fromkeys(Path(run) for run in runs)
        self.run = widgets.Dropdown(
            description="Run", options=[(_label(path), path) for path in paths]
        )
        self.rank = widgets.Dropdown(description="Rank")
        self.step = widgets.Dropdown(description="Step")
        self.zoom = widgets.FloatRangeSlider(
            description="Zoom (%)",
            value=(0, 100),
            step=0.01,
            continuous_update=False,
            layout={"width": "95%"},
        )
        self.drill = {level: widgets.Dropdown(description=level.title()) for level in LEVELS[:-1]}
        self._chart, self._table = widgets.Output(), widgets.Output()
        self._controls = [self.run, self.rank, self.step, *self.drill.values()]
        for control in [*self._controls, self.zoom]:
            control.observe(lambda change: self._changed(change["owner"]), "value")
        self._adjust_after(self.run)

    @property
    def recording(self) -> Recording:
        return self._read(self.run.value)

    @property
    def _views(self) -> TraceViews:
        rank = self.recording.rank(self.rank.value)
        return self._open(rank.path, rank.source.gpu_id)

    def steps(self) -> pd.DataFrame:
        """Return the chosen rank's steps."""
        return self.recording.rank(self.rank.value).steps

    def timeline(self) -> pd.DataFrame:
        """Return the bars of the chosen step, as far as it is zoomed."""
        start, end = self._views.window_ms(self._chosen(self.step))
        return self._views.timeline(
            *(start + (end - start) * part / 100 for part in self.zoom.value)
        )

    def table(self) -> pd.DataFrame:
        """Return the time of the first level that has not been chosen yet."""
        depth = next(
            (i for i, box in enumerate(self.drill.values()) if self._chosen(box) is None), 3
        )
        return self._level(depth)

    def chart(self) -> Any:
        """Return the timeline as an Altair chart."""
        step = self._chosen(self.step)
        when = "all steps" if step is None else f"step {step}"
        title = f"{self.run.label}: rank {self.rank.value}, {when}"
        return timeline_chart(self.timeline().round(6), title, WIDTH)

    def _level(self, depth: int) -> pd.DataFrame:
        work = self._views.work(self._chosen(self.step))
        for level in LEVELS[:depth]:
            work = work[work[level] == self._chosen(self.drill[level])]
        # Totals by op leave communication out; by kernel they do not.
        is_comm = depth and (work["category"] == "Communication").all()
        return work_by(work, *([LEVELS[depth], "kernel"][: 1 + bool(is_comm and depth < 3)]))

    @staticmethod
    def _chosen(control: widgets.Dropdown) -> Any:
        return None if control.index in (None, 0) else control.value

    def _changed(self, control: widgets.Widget) -> None:
        if not self._is_adjusting:
            self._adjust_after(control)
            self._draw(chart=control not in self.drill.values())

    @contextmanager
    def _adjusting(self) -> Iterator[None]:
        self._is_adjusting, self._problem = True, None
        try:
            yield
        except InputError as error:
            self._problem = str(error)
        finally:
            self._is_adjusting = False

    def _adjust_after(self, control: widgets.Widget) -> None:
        """Offer new choices in the controls that depend on `control`, keeping what still holds."""
        if control is self.zoom:
            return
        with self._adjusting():
            if control not in self.drill.values():
                self.zoom.value = (0, 100)
            for later in self._controls[self._controls.index(control) + 1 :]:
                options, kept = self._options(later), later.value
                later.options = options
                later.value = kept if kept in [value for _, value in options] else options[0][1]

    def _options(self, control: widgets.Dropdown) -> list[tuple[str, Any]]:
        if control is self.rank:
            return [(_rank_label(summary), summary.rank) for summary in self.recording.summaries]
        everything: list[tuple[str, Any]] = [("All", ...)]
        if control is self.step:
            steps = self._views.steps.drop_duplicates("step")
            return everything + [
                (f"{r.step}: {r.step_ms:,.1f} ms", r.step) for r in steps.itertuples()
            ]
        boxes = list(self.drill.values())
        depth = boxes.index(control)
        if depth and self._chosen(boxes[depth - 1]) is None:
            return everything
        names = self._level(depth)[LEVELS[depth]].drop_duplicates().head(_CHOICES_SHOWN)
        return everything + [(name or "(none recorded)", name) for name in names]

    def _draw(self, chart: bool = True) -> None:
        if chart:
            with _replacing(self._chart):
                alert(self._problem, tone="bad") if self._problem else show_chart(self.chart())
        with _replacing(self._table):
            if not self._problem:
                table = self.table()
                columns: dict[str, Any] = {
                    level: level.title() for level in LEVELS if level in table
                }
                columns |= {
                    "ms": "ms",
                    "share": ("Share", ".1%"),
                    "calls": "Calls",
                    "mean_us": "Mean µs",
                }
                show_table(table, columns, limit=15)

    def _ipython_display_(self) -> None:
        pickers, drill = widgets.HBox(self._controls[:3]), widgets.HBox(self._controls[3:])
        display(widgets.VBox([pickers, self.zoom, self._chart, drill, self._table]))
        self._draw()


@contextmanager
def _replacing(area: widgets.Output) -> Iterator[None]:
    """Make what the block displays the content of `area`."""
    # Not `with area`, on which papermill and nbmake can hang (jupyter/nbclient issue 312).
    with capture_output(stdout=False, stderr=False) as captured:
        try:
            yield
        except InputError as error:
            alert(str(error), tone="bad")
    area.outputs = tuple(
        {"output_type": "display_data", "data": shown.data, "metadata": shown.metadata}
        for shown in captured.outputs
    )


def _rank_label(summary: Summary) -> str:
    gpu = summary.source.gpu_id and f"GPU {summary.source.gpu_id}"
    place = ", ".join(filter(None, [summary.host, gpu]))
    return f"{summary.rank} ({place})" if place else str(summary.rank)


def _label(path: Path) -> str:
    """Name a run by its last folders, since many are called `traces`."""
    if path.is_relative_to(cache_folder("")):
        return "The synthetic sample"
    return str(Path(*path.parts[-3:]))
