"""End a process that cannot be measured, and leave the reason in its journal."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from typing import NoReturn

from .identity import current_rank
from .records import note

OUR_FAULT = "leverbook: the step timer failed"


def give_up(folder: str) -> NoReturn:
    """End the process over the exception being handled, and say that the fault is ours."""
    print(f"{OUR_FAULT}\n{traceback.format_exc()}", file=sys.stderr)
    fail(folder, "instrumentation", traceback.format_exc())


def fail(folder: str, cause: str, detail: str) -> NoReturn:
    # Not an exception: Python would print it and go on, and so would many a script.
    with contextlib.suppress(OSError):
        note(folder, current_rank(), "failure", cause=cause, detail=detail)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(1)
