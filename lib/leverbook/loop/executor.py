"""Real runs for a campaign: where the loop meets the jobs and the analysis."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from leverbook.errors import InputError
from leverbook.files import plain, read_stored
from leverbook.hardware.nodes import read_exclude, read_platform
from leverbook.jobs import Allocation, Site, Workload, allocate, load_site, load_workload
from leverbook.loop.history import History, Setup, WorkloadValues
from leverbook.loop.levers import Configuration, Lever, merge_catalogs, read_levers
from leverbook.loop.measurement import Claim, Measurement, Analysis
from leverbook.loop.reading import read_measurement
from leverbook.onnode.records import public_values
from leverbook.text.durations import seconds
from leverbook.text.placeholders import fill

DEFAULT_CATALOG = "pytorch"
# The keys that can change without making runs incomparable.
_FREE_WORKLOAD_KEYS = {"levers", "path", "time", "stall_time", "profile", "format"}
_BINDING_SITE_KEYS = ("scheduler", "setup", "env", "container", "network", "gpus_per_node")
_SPARE_TIME, _SPARE_S = 1.5, 300


def read_setup(
    workload_file: str, site_file: str | None, catalogs: Iterable[str], exclude: Iterable[str]
) -> Setup:
    """Read and check all the files that a campaign is given."""
    workload, site = load_workload(workload_file), load_site(site_file)
    added = read_levers(list(catalogs), Path("--levers").absolute())
    own = workload.levers if workload.levers is not None or added else DEFAULT_CATALOG
    settings, env = _without_secrets(workload.settings), _without_secrets(workload.env)
    return Setup(
        workload=str(workload.path),
        site=str(site.path) if site.path else None,
        identity=_identity(workload, site),
        written=WorkloadValues(
            settings=settings,
            env=env,
            secret_env=[name for name in workload.env if name not in env],
            secret_settings=[name for name in workload.settings if name not in settings],
            hooks=workload.hook,
        ),
        catalog=merge_catalogs(read_levers(own, workload.path), added),
        exclude=[host for entry in exclude for host in read_exclude(entry)],
    )


class JobExecutor:
    """Runs on this machine or a cluster. Those between two releases share one allocation."""

    def __init__(
        self, setup: Setup, history: History, folder: Path, tell: Callable[[str], None]
    ) -> None:
        assert setup.workload
        self._workload, self._site = load_workload(setup.workload), load_site(setup.site)
        setup.check_same(replace(setup, identity=_identity(self._workload, self._site)), folder)
        # Cached, because the launcher repeats its notes for every run.
        self._setup, self._history, self._folder, self._tell = setup, history, folder, cache(tell)
        self.workload_folder: Path | None = self._workload.folder
        self.bad_nodes: dict[str, str] = {}
        self._allocation: Allocation | None = None
        self._charged_until: float | None = None
        self._asks_for_long = True

    def preflight(self) -> None:
        self._allocated()

    def obstacle(self, lever: Lever, best: Configuration) -> str | None:
        before, after = self._applied(best), self._applied(best.adding(lever))
        if unused := [name for name in after.unused_settings() if name in lever.settings]:
            return f"The workload's command and env do not use {{{unused[0]}}}."
        return "The workload already has it." if after == before else None

    def run(self, name: str, configuration: Configuration, profile: bool) -> Measurement:
        workload = self._applied(configuration)
        formula = workload.samples_per_step and fill(workload.samples_per_step, workload.settings)
        blank = Measurement(name, configuration.ids, profile, samples_formula=formula)
        try:
            allocation = self._allocated()
        except InputError as error:
            return replace(blank, mishap=str(error), was_turned_away=True)
        try:
            run = allocation.run(workload, self._runs / name, profile=profile)
        except InputError as error:
            if not self._history.first_run:
                raise
            # The workload as written has run, so it is a lever that the launcher refuses.
            return replace(blank, not_in_effect=[str(error)])
        self.bad_nodes |= allocation.bad_nodes
        # The nodes are held between runs too; time in the queue is free.
        held_s = (
            run.ended - (self._charged_until or run.started) if run.started and run.ended else 0
        )
        measurement = read_measurement(run, blank, configuration, self._history.first_run)
        self._charged_until = None if measurement.mishap else run.ended
        if run.failure and run.failure.cause == "rejected":
            # Perhaps for a limit on time that the partition does not show.
            self._asks_for_long = False
            measurement = replace(measurement, was_turned_away=True)
            self.release()
        return replace(measurement, node_hours=max(held_s, 0) * self._workload.nodes / 3600)

    def differences(self, first: Measurement, second: Measurement) -> list[str]:
        before, after = (read_platform(self._runs / run.name) for run in (first, second))
        return before.differences(after, names=(first.name, second.name))

    def analyze(self, run: Measurement, earlier: Analysis | None) -> Analysis:
        home = Path("profiles", run.name)
        self._tell(f"Analyzing {run.name}.")
        if problem := self._stage("analyze", [run.name], home):
            return Analysis(run.name, run.levers, problem=f"A profile was not analyzed: {problem}")
        result = read_stored(self._folder / home / "result.json")
        is_compared = (
            earlier
            and not earlier.problem
            and not self._stage("compare", [earlier.run, run.name], home / "compare")
        )
        return Analysis(
            run.name,
            run.levers,
            [Claim(claim["kind"], claim["share"], claim["verdict"]) for claim in result["claims"]],
            result["foms"]["matrix_tflops"],
            report=str(home / "report.html"),
            comparison=str(home / "compare" / "report.html") if is_compared else None,
        )

    def release(self) -> None:
        self._allocated().release()
        self._allocation = self._charged_until = None

    @property
    def _runs(self) -> Path:
        return self._folder / "runs"

    def _applied(self, configuration: Configuration) -> Workload:
        workload = self._workload.changed(configuration.settings, configuration.env)
        own = {str(path.resolve()) for path in workload.hooks}
        added = [hook for hook in configuration.hooks if hook not in own]
        return replace(workload, hook=[*workload.hook, *added])

    def _allocated(self) -> Allocation:
        if not self._allocation:
            self._allocation = allocate(
                self._workload,
                self._site,
                self._folder / "job",
                exclude=[*self._setup.exclude, *self._history.bad_nodes],
                time_s=self._time_to_ask_s() if self._asks_for_long else None,
                tell=self._tell,
            )
        return self._allocation

    def _time_to_ask_s(self) -> float | None:
        """Return enough time for the longest trial and a profile; at first, for two runs."""
        limit_s = seconds(self._workload.time or self._site.time or "") or 0
        if not self._history.first_run:
            return 2 * limit_s or None
        run_s = self._history.hours_a_run * 3600 / self._workload.nodes
        return max(limit_s, run_s * (2 * self._setup.rule.max_pairs + 1) * _SPARE_TIME) + _SPARE_S

    def _stage(self, name: str, runs: list[str], out: Path) -> str | None:
        """Run another stage on some runs. Return what went wrong, if it wrote no report."""
        argv = [sys.executable, "-m", "leverbook", name, *(str(self._runs / run) for run in runs)]
        argv += ["--out", str(self._folder / out)]
        if notebooks := os.environ.get("LEVERBOOK_NOTEBOOKS"):
            argv += ["--notebooks", notebooks]
        ended = subprocess.run(argv, capture_output=True, text=True, errors="replace")
        if (self._folder / out / "report.html").exists():
            return None
        return (ended.stderr.strip().splitlines() or ["it was killed."])[-1].removeprefix(
            "leverbook: "
        )


def _without_secrets(values: dict[str, str | None]) -> dict[str, str | None]:
    shown = public_values(values)
    return {name: value for name, value in values.items() if shown.get(name) == value}


def _identity(workload: Workload, site: Site) -> dict[str, str]:
    values = {key: value for key, value in vars(workload).items() if key not in _FREE_WORKLOAD_KEYS}
    values |= {f"the site's {key}": getattr(site, key) for key in _BINDING_SITE_KEYS}
    return {
        key: hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:8]
        for key, value in values.items()
    }
