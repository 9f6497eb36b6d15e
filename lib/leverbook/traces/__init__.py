"""PyTorch profiler traces: read them, link GPU work to its cause, and sum it over ranks."""

from leverbook.traces.export import export_aligned
from leverbook.traces.ops import op_summary
from leverbook.traces.overview import (
    event_table,
    idle_table,
    launch_figures,
    matrix_tflops,
    path_table,
    rank_table,
    roofline_table,
    step_table,
    work_by,
    work_table,
)
from leverbook.traces.ranks import (
    clock_offsets,
    collective_table,
    find_straggler,
    lateness_table,
    match_collectives,
)
from leverbook.traces.read import read_trace
from leverbook.traces.recording import Recording, read_recording
from leverbook.traces.summary import load_trace, summarize
from leverbook.traces.synthetic import sample_folder
from leverbook.traces.timeline import gpu_timeline

__all__ = [
    "Recording",
    "clock_offsets",
    "collective_table",
    "event_table",
    "export_aligned",
    "find_straggler",
    "gpu_timeline",
    "idle_table",
    "lateness_table",
    "launch_figures",
    "load_trace",
    "match_collectives",
    "matrix_tflops",
    "op_summary",
    "path_table",
    "rank_table",
    "read_recording",
    "read_trace",
    "roofline_table",
    "sample_folder",
    "step_table",
    "summarize",
    "work_by",
    "work_table",
]
