"""Real runs for a campaign: where the loop meets the jobs and the analysis."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from leverbook.errors import InputError, StorageError
from leverbook.files import read_stored
from leverbook.hardware.nodes import read_exclude, read_platform
from leverbook.jobs import (
    Allocation,
    Site,
    Workload,
    allocate,
    load_site,
    load_workload,
    placeholder_values,
    read_run,
    schedule,
    site_variables,
    stated_keys,
)
from leverbook.loop import allocator, winner
from leverbook.loop.history import History, Setup, WorkloadValues
from leverbook.loop.levers import Configuration, Lever, merge_catalogs, read_levers
from leverbook.loop.measurement import Analysis, Measurement
from leverbook.loop.reading import read_analysis, read_measurement
from leverbook.loop.screening import runs_left
from leverbook.loop.sources import source_digests
from leverbook.loop.space import number, read_space
from leverbook.redaction import hide_values, is_secret_name
from leverbook.text.durations import clock, seconds
from leverbook.text.placeholders import fill

DEFAULT_CATALOG = "pytorch"
# A run with a lever is ended once it has been silent for this many of the baseline's runs.
HANG_RUNS, LEAST_HANG_S = 4, 30
# The keys that can change without making runs incomparable.
_FREE_WORKLOAD_KEYS = {"levers", "search", "path", "time", "stall_time", "profile", "format"}
_BINDING_SITE_KEYS = ("scheduler", "setup", "env", "container", "network", "gpus_per_node")
_LIMIT_KEYS = {"stalled": "stall_time", "time_limit": "time"}
_SPARE_TIME, _SPARE_S = 1.5, 300


def read_setup(
    workload_file: str, site_file: str | None, catalogs: Iterable[str], exclude: Iterable[str]
) -> Setup:
    """Read and check all the files that a campaign is given."""
    workload, site = load_workload(workload_file), load_site(site_file)
    added = [os.path.abspath(name) if os.path.isfile(name) else name for name in catalogs]
    settings, env = _without_secrets(workload.settings), _without_secrets(workload.env)
    usable = {name: None for name in workload.settings if name not in workload.unused_settings()}
    shown = {"python": "python", "run_dir": "RUN_DIR"} | workload.sizes() | settings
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
        catalog=[lever.without_secrets() for lever in _read_catalogs(workload, added)],
        exclude=[host for entry in exclude for host in read_exclude(entry)],
        search=read_space(workload.search, usable, str(workload.path)),
        added_catalogs=added,
        command=shlex.join(hide_values([fill(word, shown) for word in workload.words])),
    )


def cancel_job(setup: Setup, folder: Path, tell: Callable[[str], None]) -> None:
    """End the job that a killed campaign left in its folder, if there is one."""
    if setup.workload and (folder / "job" / "allocation.json").exists():
        # A record that cannot be read must not stand in the way of starting anew.
        with suppress(InputError):
            workload, site = load_workload(setup.workload), load_site(setup.site)
            job = allocate(workload, site, folder / "job", tell=tell)
            if job.jobs and not job.jobs[-1]["state"]:
                tell(f"Ending job {job.job_id}, which the earlier campaign left running.")
                job.release()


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
        self._launched_env: dict[str, str | None] | None = None

    def preflight(self) -> None:
        self._allocated()

    def obstacle(self, lever: Lever, best: Configuration) -> str | None:
        before, after = self._applied(best), self._applied(best.adding(lever))
        if unused := [name for name in after.unused_settings() if name in lever.settings]:
            return f"The workload's command and env do not use {{{unused[0]}}}."
        for text in [*after.settings.values(), *after.env.values()]:
            found = re.fullmatch(r"\$\{(\w+)\}", text or "")
            if found and is_secret_name(found[1]) and not os.environ.get(found[1]):
                return f"It needs the secret {found[1]}; export that."
        # What the job gets from the site or the shell counts too.
        names = [name for name in after.env if name not in before.env]
        before = before.changed(env={name: self._inherited.get(name) for name in names})
        return "The workload already has it." if after == before else None

    def sources(self) -> dict[str, str]:
        workload = self._workload
        values = placeholder_values(workload, self._site, self._runs)
        words = [*(fill(word, values) for word in workload.words), *workload.hook]
        return source_digests(words, workload.folder, not self._setup.allow_changes)

    def run(self, name: str, configuration: Configuration, profile: bool) -> Measurement:
        workload = self._applied(configuration)
        formula = workload.samples_per_step and fill(workload.samples_per_step, workload.settings)
        blank = Measurement(name, configuration.ids, profile, samples_formula=formula)
        try:
            allocation = self._allocated()
        except InputError as error:
            return replace(blank, mishap=str(error), was_turned_away=True)
        limits = self._profile_length() if profile else self._limits(configuration)
        applied = replace(configuration, levers=tuple(map(self._revealed, configuration.levers)))
        try:
            if configuration.as_shipped:
                # In the job's folder, which a container can see.
                workload = self._write(configuration, self._folder / "job" / "finalist")
            run = allocation.run(replace(workload, **limits), self._runs / name, profile=profile)
        except InputError as error:
            if not self._history.first_run or isinstance(error, StorageError):
                raise
            # The workload as written has run, so it is a lever that the launcher refuses.
            return replace(blank, not_in_effect=[str(error)])
        self.bad_nodes |= allocation.bad_nodes
        # The nodes are held between runs too; time in the queue is free.
        held_s = (
            run.ended - (self._charged_until or run.started) if run.started and run.ended else 0
        )
        measurement = read_measurement(run, blank, applied, workload.env)
        self._charged_until = None if measurement.mishap else run.ended
        cause = run.failure and run.failure.cause
        if cause == "rejected":
            # Perhaps for a limit on time that the partition does not show.
            self._asks_for_long = False
            measurement = replace(measurement, was_turned_away=True)
            self.release()
        elif limit := limits.get(_LIMIT_KEYS.get(cause or "", "")):
            crash = (
                f"It hung: it {'was silent' if cause == 'stalled' else 'ran'} for {limit}, where a "
                f"whole run takes {self._history.longest_run_s:.0f} s. If it only needs long to "
                "start, as a compiler does, give the lever a startup_s."
            )
            measurement = replace(measurement, crash=crash)
        return replace(measurement, node_hours=max(held_s, 0) * self._workload.nodes / 3600)

    def write_winner(self, configuration: Configuration, folder: Path) -> None:
        self._write(configuration, folder)

    def differences(self, first: Measurement, second: Measurement) -> list[str]:
        before, after = (read_platform(self._runs / run.name) for run in (first, second))
        return before.differences(after, names=(first.name, second.name))

    def analyze(self, run: Measurement, earlier: Analysis | None) -> Analysis:
        home = Path("profiles", run.name)
        self._tell(f"Analyzing {run.name}.")
        if problem := self._stage("analyze", home, "verify", path=self._runs / run.name):
            return Analysis(run.name, run.levers, problem=f"A profile was not analyzed: {problem}")
        found = read_analysis(run, read_stored(self._folder / home / "result.json"))
        if earlier and not earlier.problem:
            sides = {"before": self._runs / earlier.run, "after": self._runs / run.name}
            if not self._stage("compare", home / "compare", None, **sides):
                found = replace(found, comparison=str(home / "compare" / "report.html"))
        return replace(found, report=str(home / "report.html"))

    def release(self) -> None:
        self._allocated().release()
        self._allocation = self._charged_until = None

    @property
    def _runs(self) -> Path:
        return self._folder / "runs"

    def _applied(self, configuration: Configuration) -> Workload:
        levers = Configuration(tuple(map(self._revealed, configuration.levers)))
        env = allocator.merged(self._inherited | self._workload.env, levers.env)
        workload = self._workload.changed(levers.settings, env)
        own = {str(path.resolve()) for path in workload.hooks}
        added = [hook for hook in levers.hooks if hook not in own]
        return replace(workload, hook=[*workload.hook, *added])

    def _revealed(self, lever: Lever) -> Lever:
        """Put back the secrets that the ledger only names."""
        shown, real = lever.without_secrets(), self._catalog.get(lever.id)
        if not real or real == real.without_secrets():
            return lever
        public = real.without_secrets()
        is_same = (shown.settings, shown.env) == (public.settings, public.env)
        return replace(lever, settings=real.settings, env=real.env) if is_same else shown

    @cached_property
    def _catalog(self) -> dict[str, Lever]:
        try:
            return {
                one.id: one for one in _read_catalogs(self._workload, self._setup.added_catalogs)
            }
        except InputError:
            return {}

    @property
    def _inherited(self) -> dict[str, str | None]:
        """The variables that the job has before its workload sets any."""
        return self._first_run_env or {**os.environ, **site_variables(self._site, 1)}

    @property
    def _first_run_env(self) -> dict[str, str | None]:
        if (first := self._history.first_run) and self._launched_env is None:
            self._launched_env = {}
            with suppress(InputError, IndexError):
                launched = read_run(self._runs / first.name).journals[0].last("launched")
                self._launched_env = dict(launched.get("env", {}))
        return self._launched_env or {}

    def _profile_length(self) -> dict[str, Any]:
        """Keep a profiled run within the first run's steps: the script may have no more."""
        own, first = self._workload, self._history.first_run
        if not (own.steps and first and first.steps):
            return {}
        spare = first.steps - ((schedule(own, True).stop_after or 0) - own.steps)
        return {"steps": min(own.steps, spare) if spare > 0 else None}

    def _limits(self, configuration: Configuration) -> dict[str, Any]:
        """Return the time limits that end a lever's run soon if it hangs."""
        run_s, own = self._history.longest_run_s, self._workload
        if not (run_s and configuration.levers):
            return {}
        startup_s = sum(lever.startup_s for lever in configuration.in_force)
        stall_s = max(LEAST_HANG_S, HANG_RUNS * run_s) + HANG_RUNS * startup_s
        # With a set number of steps, a larger batch makes a run that much longer.
        growth = math.prod(
            max(1, (number(value) or 0) / was)
            for name, value in configuration.settings.items()
            if (was := number(own.settings.get(name)) or 0) > 0
        )
        limits = {"stall_time": (stall_s, own.stall_time)}
        limits["time"] = (2 * stall_s * growth, own.time or self._site.time or "")
        return {
            key: clock(math.ceil(ours))
            for key, (ours, theirs) in limits.items()
            if ours < (seconds(theirs) or 30 * 86400)
        }

    def _write(self, configuration: Configuration, folder: Path) -> Workload:
        workload = self._applied(configuration)
        if workload.started_per == "process" and "RANK" in self._first_run_env.keys() - os.environ:
            # The launcher found that this lone process needs a rank's variables.
            workload = replace(workload, once_per="rank")
        return winner.write_files(folder, workload, self._site, configuration, self._history)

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
        runs = max(2 * self._setup.rule.max_pairs + 1, runs_left(self._history))
        return max(limit_s, run_s * runs * _SPARE_TIME) + _SPARE_S

    def _stage(self, name: str, out: Path, then: str | None, **paths: Path) -> str | None:
        """Run another stage's notebook on some runs. Return what went wrong, if anything did."""
        from leverbook.stage import run_stage

        parameters = {key: str(path) for key, path in (paths | {"out": self._folder / out}).items()}
        try:
            run_stage(name, parameters, then=then)
        except StorageError:
            raise
        # A profile only orders the levers, so no fault in reading it may end the campaign.
        except Exception as error:
            return (str(error).strip().splitlines() or [type(error).__name__])[-1]
        return None


def _read_catalogs(workload: Workload, added_names: list[str]) -> list[Lever]:
    added = read_levers(added_names, Path("--levers").absolute())
    is_stated = workload.levers is not None or added or workload.search
    own = read_levers(workload.levers if is_stated else DEFAULT_CATALOG, workload.path)
    return merge_catalogs(own, added)


def _without_secrets(values: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: value for name, value in values.items() if hide_values(value, name) == value}


def _identity(workload: Workload, site: Site) -> dict[str, str]:
    names = [one.name for one in fields(workload) if one.name not in _FREE_WORKLOAD_KEYS]
    values = {name: getattr(workload, name) for name in names}
    values |= {f"the site's {key}": getattr(site, key) for key in _BINDING_SITE_KEYS}
    return {
        key: hashlib.sha256(json.dumps(stated_keys(value), sort_keys=True).encode()).hexdigest()[:8]
        for key, value in values.items()
    }
