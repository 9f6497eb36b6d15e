"""Leave in a rank's journal why it cannot be measured, and end it if need be."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import NoReturn

from .identity import current_rank
from .records import note

OUR_FAULT = "leverbook: the step timer failed"


def report_fault(folder: str) -> None:
    """Record the exception being handled, and say that the fault is ours."""
    print(f"{OUR_FAULT}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
    _record(folder, "instrumentation", traceback.format_exc())


def give_up(folder: str) -> NoReturn:
    report_fault(folder)
    os._exit(1)


def fail(folder: str, cause: str, detail: str) -> NoReturn:
    # Not an exception: Python would print it and go on, and so would many a script.
    _record(folder, cause, detail)
    os._exit(1)


def _record(folder: str, cause: str, detail: str) -> None:
    with contextlib.suppress(OSError):
        note(folder, current_rank(), "failure", cause=cause, detail=detail)
        sys.stdout.flush()
        sys.stderr.flush()
