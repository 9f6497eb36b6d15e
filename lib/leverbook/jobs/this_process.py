"""Measure the training that this very process does, into a run folder."""

from __future__ import annotations

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from leverbook.files import write_json
from leverbook.jobs.allocation import quiet
from leverbook.jobs.launching import clear_folder
from leverbook.jobs.run_outcome import OUTCOME, close_run
from leverbook.jobs.run_setup import prepare
from leverbook.jobs.script import stage_code
from leverbook.jobs.sidecars import RunPlan
from leverbook.jobs.site import Site
from leverbook.jobs.slurm import JobStatus
from leverbook.jobs.supervisors import Supervisors
from leverbook.jobs.workload import Workload
from leverbook.onnode import frameworks
from leverbook.onnode.identity import current_rank
from leverbook.onnode.records import host_name, read_json, scrub
from leverbook.onnode.watch import Watch
from leverbook.runs import Blame, Failure, create_run, read_run


@contextmanager
def measure_this_process(workload: Workload, folder: Path) -> Iterator[None]:
    """Time and profile the steps taken in the block. The workload's command is not run.

    However the block ends, PyTorch is left as it was found and the folder is a finished run.
    """
    code, job_id = folder / "job" / "code", os.environ.get("SLURM_JOB_ID") or f"local-{os.getpid()}"
    site = Site(scheduler="local", telemetry={"collector": "sampler"})
    prepared = prepare(RunPlan(workload, site, folder, code), True)
    clear_folder(folder, quiet)
    # JupyterLab tells a kernel which notebook it serves.
    source = os.path.basename(os.environ.get("JPY_SESSION_NAME") or sys.argv[0]) or "Python"
    named = replace(prepared.manifest.workload, command=["leverbook.record", "in", source])
    create_run(folder, replace(prepared.manifest, workload=named))
    stage_code(code)
    # One rank's telemetry holds the whole node's.
    request = replace(prepared.request, sidecars=[]) if current_rank() else prepared.request
    failures: list[Failure] = []

    def give_up() -> None:
        failures.append(_failure("instrumentation", "fault", "The step timer failed:"))
        watch.abandon()

    plan = read_json(str(folder / "ranks" / "plan.json")) | {"is_late": True}
    watch, started = Watch(str(folder), plan, give_up), time.time()
    supervisors = Supervisors(request, code, [], job_id)
    try:
        with supervisors:
            try:
                frameworks.install(watch)
                yield
            finally:
                watch.finish()
                watch.patches.undo()
    except Exception:
        failures.append(_failure("workload", "error", "The recorded code raised"))
        raise
    finally:
        outcome = {"job_id": job_id, "ending": "exited", "exit_code": 0}
        outcome |= {"attempt": str(folder / "job"), "started": started, "ended": time.time()}
        write_json(folder / OUTCOME, outcome | {"messages": supervisors.warnings})
        status = JobStatus("FAILED" if failures else "COMPLETED", job_id, [host_name()])
        close_run(read_run(folder), status, next(iter(failures), None))


def _failure(blame: Blame, cause: str, lead: str) -> Failure:
    """Describe the exception that is being handled."""
    text = scrub(traceback.format_exc())
    return Failure(blame, cause, f"{lead} {text.strip().splitlines()[-1]}", excerpt=text)
