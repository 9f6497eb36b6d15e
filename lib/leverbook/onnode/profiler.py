"""Profile the chosen steps of one rank, and give way to a profiler that the script runs."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable, Iterator

from .lines import LineSampler
from .parts import StepParts
from .records import note
from .vendor_profilers import MarkedSteps


class StepProfiler:
    def __init__(self, torch: Any, folder: str, rank: int, wanted: Any, on_gpu: bool) -> None:
        self.is_acting = False
        self.parts: StepParts | None = None
        self._torch, self._folder, self._rank, self._on_gpu = torch, folder, rank, on_gpu
        self.wanted: Any = wanted if torch and wanted and rank in wanted["ranks"] else None
        self._name = f"rank-{rank}.pt.trace.json"
        self._session: Any = None
        self._lines: LineSampler | None = None
        self._has_saved = False

    def step(self, finished: int, start_parts: Callable[[], StepParts]) -> None:
        # The step before the first is the profiler's own warm-up.
        wanted = self.wanted
        if not wanted or finished < wanted["first"] - 2:
            return
        with self._acting():
            if finished == wanted["last"]:
                self._save_parts()
            if self._session is None:
                self._start()
            else:
                self._session.step()
            if finished == wanted["first"] - 1:
                self.parts = start_parts()
                self._lines = LineSampler(self.parts.current)
                self.parts.on_new_part = functools.partial(self._lines.sample, begins_part=True)
            if finished == wanted["last"]:
                self._session.stop()
                self._session = self.wanted = None

    def give_way(self) -> None:
        """Two profilers at once crash the process."""
        if self.wanted:
            self.discard()
            self._explain("the script runs a profiler of its own; name its files under `traces`")

    def discard(self) -> None:
        session, self._session, self.wanted = self._session, None, None
        with self._acting():
            self._stop_parts()
            if session is not None:
                session.on_trace_ready = None
                session.stop()

    def withdraw(self) -> None:
        """Drop the profile, even if it is saved: its steps were not the job's after all."""
        self.discard()
        if self._has_saved:
            with contextlib.suppress(OSError):
                os.remove(os.path.join(self._folder, "traces", self._name))

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        """A profiler that fails costs the trace, not the run."""
        self.is_acting = True
        try:
            yield
        except Exception as error:
            self._explain(f"the profiler failed ({type(error).__name__}: {error})")
            self.discard()
        finally:
            self.is_acting = False

    def _start(self) -> None:
        profiler, wanted = self._torch.profiler, self.wanted
        steps, kinds = wanted["last"] - wanted["first"] + 1, profiler.ProfilerActivity
        if wanted.get("tool", "torch") != "torch":
            self._session = MarkedSteps(self._torch, wanted["tool"], self._rank, steps)
            self._session.start()
            return
        self._session = profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if self._on_gpu else [kinds.CPU],
            schedule=profiler.schedule(wait=0, warmup=1, active=steps, repeat=1),
            on_trace_ready=self._save,
            record_shapes=True,
            with_stack=wanted["stacks"],
        )
        self._session.start()

    def _stop_parts(self) -> None:
        parts, self.parts = self.parts, None
        if parts:
            parts.stop()
        if self._lines:
            self._lines.stop()

    def _save_parts(self) -> None:
        parts = self.parts
        self._stop_parts()
        if parts and self._lines:
            steps = self.wanted["last"] - self.wanted["first"] + 1
            self._note("parts", steps=steps, parts=parts.totals(), lines=self._lines.totals())

    def _save(self, session: Any) -> None:
        # Under its final name only when whole. Not gzipped: that would stall the other ranks.
        scratch = os.path.join(self._folder, "ranks", f"{os.getpid()}-{self._name}")
        session.export_chrome_trace(scratch)
        if self._lines and not self.wanted["stacks"]:
            self._lines.add_to_trace(scratch)
        os.replace(scratch, os.path.join(self._folder, "traces", self._name))
        self._has_saved = True

    def _explain(self, reason: str) -> None:
        self._note("no_trace", reason=reason)

    def _note(self, event: str, **fields: Any) -> None:
        note(self._folder, self._rank, event, pid=os.getpid(), **fields)
