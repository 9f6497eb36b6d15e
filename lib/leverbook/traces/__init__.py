"""PyTorch profiler traces: read them, link GPU work to its cause, and sum it over ranks."""

from leverbook.traces.activity import IDLE_KINDS, KINDS
from leverbook.traces.call_sites import NO_LAUNCH
from leverbook.traces.categories import category_of, portable_name
from leverbook.traces.costs import FAMILIES, MATRIX_FAMILIES, read_op_models
from leverbook.traces.counters import counter_table, measured_table
from leverbook.traces.export import export_aligned
from leverbook.traces.intervals import Intervals, bounds
from leverbook.traces.model import Source, is_kind, named, names_at, pick
from leverbook.traces.ops import Work, op_summary
from leverbook.traces.overview import (
    breakdown,
    event_table,
    idle_table,
    kernel_table,
    launch_figures,
    matrix_tflops,
    modelled_share,
    path_table,
    rank_table,
    roofline_table,
    stacked,
    step_table,
    work_by,
    work_table,
)
from leverbook.traces.profilers import read_trace
from leverbook.traces.ranks import (
    clock_offsets,
    collective_table,
    match_collectives,
    waiting_shares,
)
from leverbook.traces.recording import Recording, read_recording
from leverbook.traces.replayed_job import ReplayedJob
from leverbook.traces.replayed_rank import ReplayedRank
from leverbook.traces.step_graph import Change
from leverbook.traces.step_tasks import Task
from leverbook.traces.stragglers import Straggler, find_straggler, is_pipeline_bound, lateness_table
from leverbook.traces.summary import Summary, load_trace, summarize
from leverbook.traces.synthetic import sample_folder
from leverbook.traces.timeline import gpu_timeline
from leverbook.traces.views import TraceViews

__all__ = [
    "FAMILIES",
    "IDLE_KINDS",
    "KINDS",
    "MATRIX_FAMILIES",
    "NO_LAUNCH",
    "Change",
    "Intervals",
    "Recording",
    "ReplayedJob",
    "ReplayedRank",
    "Source",
    "Straggler",
    "Summary",
    "Task",
    "TraceViews",
    "Work",
    "bounds",
    "breakdown",
    "category_of",
    "clock_offsets",
    "collective_table",
    "counter_table",
    "event_table",
    "export_aligned",
    "find_straggler",
    "gpu_timeline",
    "idle_table",
    "is_kind",
    "is_pipeline_bound",
    "kernel_table",
    "lateness_table",
    "launch_figures",
    "load_trace",
    "match_collectives",
    "matrix_tflops",
    "measured_table",
    "modelled_share",
    "named",
    "names_at",
    "op_summary",
    "path_table",
    "pick",
    "portable_name",
    "rank_table",
    "read_op_models",
    "read_recording",
    "read_trace",
    "roofline_table",
    "sample_folder",
    "stacked",
    "step_table",
    "summarize",
    "waiting_shares",
    "work_by",
    "work_table",
]
