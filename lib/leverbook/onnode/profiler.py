"""Profile the chosen steps of one rank, and give way to a profiler that the script runs."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

from .records import note


class StepProfiler:
    def __init__(self, torch: Any, folder: str, plan: dict[str, Any]) -> None:
        # The first and last step of each profile that the script took; None while it lasts.
        self.script_spans: list[list[Any]] = []
        self._torch, self._folder, self._wanted = torch, folder, plan["profile"]
        self._session: Any = None
        self._is_ours = False
        self._rank, self._on_gpu = 0, False

    def begin(self, rank: int, on_gpu: bool) -> None:
        self._rank, self._on_gpu = rank, on_gpu
        if self._wanted and rank not in self._wanted["ranks"]:
            self._wanted = None

    def step(self, finished: int) -> None:
        # The step before the first is the profiler's own warm-up.
        if not self._wanted or finished < self._wanted["first"] - 2:
            return
        with self._acting():
            if self._session is None:
                self._start()
            else:
                self._session.step()
            if finished == self._wanted["last"]:
                self._session.stop()
                self._session = self._wanted = None

    def script_starts(self, step: int) -> None:
        if self._is_ours:
            return
        self.script_spans.append([step, None])
        if self._wanted:
            # Two profilers at once crash the process.
            self.discard()
            self._explain("the script runs a profiler of its own; name its files under `traces`")

    def script_stops(self, step: int) -> None:
        if not self._is_ours and self.script_spans:
            self.script_spans[-1][1] = step

    def discard(self) -> None:
        session, self._session, self._wanted = self._session, None, None
        if session is not None:
            with self._acting():
                session.on_trace_ready = None
                session.stop()

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        """A profiler that fails costs the trace, not the run."""
        self._is_ours = True
        try:
            yield
        except Exception as error:
            self._explain(f"the profiler failed ({type(error).__name__}: {error})")
            self.discard()
        finally:
            self._is_ours = False

    def _start(self) -> None:
        profiler, wanted = self._torch.profiler, self._wanted
        kinds = profiler.ProfilerActivity
        self._session = profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU],
            schedule=profiler.schedule(
                wait=0, warmup=1, active=wanted["last"] - wanted["first"] + 1, repeat=1
            ),
            on_trace_ready=self._save,
            record_shapes=True,
            with_stack=wanted["stacks"],
        )
        self._session.start()

    def _save(self, session: Any) -> None:
        # Under its final name only when whole. Not gzipped: that would stall the other ranks.
        name = f"rank-{self._rank}.pt.trace.json"
        scratch = os.path.join(self._folder, "ranks", name)
        session.export_chrome_trace(scratch)
        os.replace(scratch, os.path.join(self._folder, "traces", name))

    def _explain(self, reason: str) -> None:
        note(self._folder, self._rank, "no_trace", reason=reason)
