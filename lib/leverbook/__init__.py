"""Leverbook: where does a training job's time go, and which change really helps?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError

if TYPE_CHECKING:
    from leverbook.loop import decide
    from leverbook.planning import project
    from leverbook.recorder import record
    from leverbook.traces import gpu_timeline, op_summary, read_trace, summarize

__all__ = [
    "InputError",
    "decide",
    "gpu_timeline",
    "op_summary",
    "project",
    "read_trace",
    "record",
    "summarize",
]

# Loaded on first use, so that the command line starts without pandas.
_HOMES = {
    "decide": "loop",
    "gpu_timeline": "traces",
    "op_summary": "traces",
    "project": "planning",
    "read_trace": "traces",
    "record": "recorder",
    "summarize": "traces",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'leverbook' has no attribute {name!r}")
    return getattr(import_module(f"leverbook.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
