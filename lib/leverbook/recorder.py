"""`with leverbook.record():`, which is `leverbook run` for a loop in a notebook or a script."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import ExitStack
from html import escape
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from leverbook import jobs
from leverbook.errors import InputError
from leverbook.files import PathLike, plain, read_stored, shipped
from leverbook.onnode.identity import current_rank
from leverbook.stage import (
    answer_lines,
    lock_folder,
    printable,
    run_stage,
    stage_folder,
    warning_lines,
)

_RECORDING = threading.Lock()


def record(
    out: PathLike | None = None,
    *,
    step: str | None = None,
    samples_per_step: float | None = None,
    warmup_steps: int = 5,
    profile: bool = True,
) -> Recorder:
    """Time and profile the training inside a `with` block, then analyze it and print the answer.

    `out` is the folder for the results: by default, a new one under `outputs/`. The other
    arguments are those of a workload file. A function of the notebook is `step="__main__:name"`.
    """
    workload = jobs.Workload(
        [sys.executable],
        path=Path("leverbook.record()"),
        step=step,
        samples_per_step=None if samples_per_step is None else str(samples_per_step),
        warmup_steps=warmup_steps,
        profile=profile,
    )
    return Recorder(workload, out)


class Recorder:
    """What `record` returns. Once the block has ended, it displays as the answer.

    `foms` has the figures of merit, `result` all of `result.json`, and `folder` the files.
    """

    def __init__(self, workload: jobs.Workload, out: PathLike | None) -> None:
        self.foms: dict[str, float | None] = {}
        self.result: dict[str, Any] = {}
        self.folder: Path | None = None
        self._workload, self._out = workload, out

    def __enter__(self) -> Self:
        if not _RECORDING.acquire(blocking=False):
            raise InputError("leverbook.record() is recording already; use one block at a time.")
        with ExitStack() as stack:
            stack.callback(_RECORDING.release)
            # Ranks record apart, since a script may well record on only some of them.
            self._rank = current_rank()
            out = f"{Path(self._out)}-rank-{self._rank}" if self._out and self._rank else self._out
            self.folder = stage_folder("run", out)
            stack.callback(lock_folder(self.folder).release)
            stack.enter_context(jobs.measure_this_process(self._workload, self.folder))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self.folder
        self._stack.__exit__(kind, error, traceback)
        self.foms, self.result = jobs.read_run(self.folder).foms, {}
        # An interrupt is the usual end of a long loop; an error should not wait for a report.
        if isinstance(error, Exception) or self._rank:
            return
        # Naming the notebooks gives them a kernel of their own, apart from the user's.
        run_stage("run", {"out": self.folder, "reuse": True}, shipped("notebooks"))
        self.result = plain(read_stored(self.folder / "result.json"))
        self.foms = self.result["foms"]
        print(self)

    def __repr__(self) -> str:
        if not (self.result and self.folder):
            return f"<leverbook.record: {self.folder or 'not begun'}>"
        answer = answer_lines(self.result, self.folder / "report.html")
        return "\n".join([*warning_lines(self.result), *answer])

    def _repr_html_(self) -> str | None:
        if not (self.result and self.folder):
            return None
        report = self.folder / "report.html"
        answer, *more = map(escape, printable(self.result["summary"]).splitlines())
        lines = [f"<b>{answer}</b>", *more, *map(escape, warning_lines(self.result))]
        lines.append(f'<a href="{quote(os.path.relpath(report))}">{escape(str(report))}</a>')
        return f'<p class="tex2jax_ignore mathjax_ignore">{"<br>".join(lines)}</p>'
