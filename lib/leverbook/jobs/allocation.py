"""Allocate, run, release: many runs on the same nodes, on SLURM or this machine."""

from __future__ import annotations

import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from leverbook.errors import InputError
from leverbook.files import PathLike, write_json
from leverbook.jobs import preflight, requests, slurm
from leverbook.jobs.failures import INTERRUPTED
from leverbook.jobs.job_monitor import AllocationError, JobMonitor
from leverbook.jobs.run_outcome import close_run, read_outcome
from leverbook.jobs.run_setup import prepare
from leverbook.jobs.script import JobSpec
from leverbook.jobs.sidecars import RunPlan
from leverbook.jobs.site import Site
from leverbook.jobs.slurm import JobStatus
from leverbook.jobs.workload import Workload
from leverbook.onnode.request import Request
from leverbook.runs import UNFINISHED, Failure, Run, create_run, is_run, read_run

Tell = Callable[[str], object]


def quiet(_message: str) -> None:
    """Tell nobody."""


@dataclass(frozen=True)
class NodeOutput:
    host: str
    # None where the node was silent or the command ran out of time.
    exit_code: int | None
    stdout: str
    stderr: str


def allocate(
    workload: Workload,
    site: Site,
    folder: PathLike,
    *,
    exclude: Iterable[str] = (),
    time_s: float | None = None,
    probe: bool = True,
    tell: Tell = quiet,
) -> Allocation:
    """Check that the workload's nodes can be had, or find the job that `folder` already has.

    The job is submitted when it is first needed. `time_s` is cut to the partition's limit.
    """
    spec = preflight.job_spec(workload, site, exclude, time_s, probe)
    if time_s and spec.kind == "sbatch":
        longest = preflight.longest_time_s(site, spec.cluster)
        spec = replace(spec, time_s=min(time_s, longest or time_s))
    allocation = Allocation(spec, Path(os.path.abspath(folder)), tell)
    if not allocation.jobs:
        preflight.check_nodes(spec)
    return allocation


class Allocation:
    def __init__(self, spec: JobSpec, folder: Path, tell: Tell) -> None:
        self.folder = folder
        self._spec, self._tell = spec, tell
        self._monitor = JobMonitor(spec, folder, tell)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def jobs(self) -> list[dict[str, str | None]]:
        """The `job_id` and end `state` of every job so far."""
        return [{"job_id": job.job_id, "state": job.state} for job in self._monitor.jobs]

    @property
    def job_id(self) -> str | None:
        return self._monitor.job.job_id if self._monitor.jobs else None

    @property
    def nodes(self) -> list[str]:
        """The current job's nodes, once they have proved their mounts."""
        ready = self._monitor.jobs and self._monitor.job.read("ready.json")
        return json.loads(ready)["nodes"] if ready else []

    @property
    def bad_nodes(self) -> dict[str, str]:
        return dict(self._monitor.bad_nodes)

    def exclude(self, hosts: Iterable[str], reason: str) -> None:
        """Keep these nodes out of later jobs, and give up the current one if it has any."""
        found = dict.fromkeys(hosts, reason)
        self._monitor.bad_nodes = found | self._monitor.bad_nodes
        self._monitor.save()
        if found.keys() & set(self.nodes) and self._spec.kind != "local":
            self.release()

    def onnode(self, module: str, *args: object, container: bool = False) -> list[str]:
        plan = self._plan(self._spec.workload, self.folder)
        return plan.onnode(module, *args, container=container)

    def wait(self) -> list[str]:
        """Return the nodes, once a job holds them. Raises AllocationError."""
        monitor = self._monitor
        monitor.ensure()
        monitor.wait_until(lambda: monitor.has("ready.json"), lambda: False)
        return self.nodes

    def run(
        self, workload: Workload, folder: PathLike, *, profile: bool = False, is_last: bool = False
    ) -> Run:
        """Run the workload into `folder`, or finish the run that is there.

        A failed run is returned, not raised. With `is_last`, the job ends with the run.
        """
        folder = Path(os.path.abspath(folder))
        if is_run(folder) and (run := read_run(folder)).state != UNFINISHED:
            return run
        if workload.nodes > self._spec.workload.nodes:
            raise InputError(f"{workload.path}: needs more nodes than were allocated; lower them.")
        prepared = prepare(self._plan(workload, folder), profile)
        is_new = not is_run(folder)
        if is_new:
            create_run(folder, prepared.manifest)
        for note in prepared.manifest.notes if is_new else []:
            self._tell(note)
        self._monitor.outline = requests.outline(prepared.request, self._spec.kind != "local")
        record = read_run(folder).manifest
        request = replace(prepared.request, id=record.id, is_last=is_last)
        queued = self._queue_path(record.submitted, record.id)
        try:
            return self._run_to_end(folder, request, queued)
        finally:
            queued.unlink(missing_ok=True)

    def _run_to_end(self, folder: Path, request: Request, queued: Path) -> Run:
        monitor = self._monitor
        try:
            status = self._serve(folder, request, queued)
            if request.is_last and not status.has_ended:
                status = monitor.settle()
            elif read_outcome(folder).get("exit_code") != 0 and not status.has_ended:
                # The ranks may have died because the scheduler is ending the job.
                is_ending = monitor.has("exit") or monitor.status().state != "RUNNING"
                status = monitor.settle() if is_ending else status
        except AllocationError as error:
            state = error.status.state if error.status.has_ended else "FAILED"
            return self._close(folder, replace(error.status, state=state), error.failure)
        except KeyboardInterrupt:
            self.cancel(folder)
            raise
        if status.state == "NODE_FAIL":
            status = replace(status, failed_nodes=slurm.down_nodes(status.nodes or self.nodes))
        run = self._close(folder, status)
        if run.failure and run.failure.blame == "node":
            self.exclude(run.failure.nodes, run.failure.message)
        return run

    def _serve(self, folder: Path, request: Request, queued: Path) -> JobStatus:
        monitor = self._monitor
        if not queued.exists() and not read_outcome(folder):
            monitor.retire_outdated()
            # Queued before the job exists, so that it does the work with no launcher alive.
            queued.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_json(queued, request, keep_secrets=True)
            monitor.ensure()
        elif monitor.jobs and request.kind == "run":
            self._tell(f"Found job {self.job_id or monitor.job.name} again.")
        return monitor.wait_until(
            lambda: "finished" in read_outcome(folder), lambda: bool(read_outcome(folder))
        )

    def cancel(self, folder: Path) -> Run:
        """Cancel the job under the unfinished run in `folder`, and record what became of it."""
        status, failure = JobStatus("CANCELLED"), INTERRUPTED
        if self._monitor.jobs:
            status = self._monitor.end("cancel", lambda: _is_idle(folder))
            job = self._monitor.job
            message = f"You interrupted it, and job {job.job_id or job.name} was cancelled."
            if job.kind == "salloc":
                message = "You interrupted it. The run was ended; your allocation is untouched."
            elif job.kind == "sbatch" and status.state in ("RUNNING", "PENDING", slurm.UNKNOWN):
                message = f"You interrupted it, but the job may live on: scancel --name={job.name}"
            failure = replace(failure, message=message)
            self._tell(message)
        for queued in self.folder.glob("queue/*"):
            queued.unlink(missing_ok=True)
        if read_outcome(folder).get("ending") == "exited":
            return self._close(folder, JobStatus("RUNNING", self.job_id))
        return self._close(folder, JobStatus("CANCELLED", self.job_id, status.nodes), failure)

    def _close(self, folder: Path, status: JobStatus, failure: Failure | None = None) -> Run:
        self._monitor.hide_secrets()
        known = {"back_end": self._spec.kind, "jobs": self.jobs, "bad_nodes": self.bad_nodes}
        return close_run(read_run(folder), status, failure, **known)

    def on_each_node(
        self,
        argv: Sequence[str],
        *,
        timeout_s: float = 120,
        container: bool = False,
        hosts: Sequence[str] | None = None,
        together: bool = False,
    ) -> list[NodeOutput]:
        """Run a command once on each node. `together` starts them under the site's MPI."""
        held = self.wait()
        # srun numbers its tasks in the job's order, whatever order it is given.
        hosts = [host for host in held if hosts is None or host in hosts]
        folder = Path(tempfile.mkdtemp(prefix="command-", dir=self.folder))
        plan = self._plan(self._spec.workload, folder)
        request = requests.command_request(plan, argv, hosts, container, together)
        request = replace(request, id=secrets.token_hex(4), time_s=timeout_s)
        queued = self._queue_path(time.time(), request.id)
        try:
            self._serve(folder, request, queued)
        finally:
            queued.unlink(missing_ok=True)
        codes = {m["host"]: m.get("exit_code") for m in read_outcome(folder).get("messages", [])}

        def printed(*names: str) -> str:
            paths = [folder / name for name in names if (folder / name).exists()]
            return paths[0].read_text(errors="replace") if paths else ""

        return [
            NodeOutput(h, codes.get(h), printed(f"{h}.out"), printed(f"{h}.err", "launcher.log"))
            for h in hosts
        ]

    def release(self) -> None:
        """Give the nodes back, ending what still runs on them."""
        monitor = self._monitor
        if monitor.jobs and not monitor.job.state:
            monitor.end("cancel" if any(self.folder.glob("queue/*")) else "release")
        monitor.hide_secrets()

    def _plan(self, workload: Workload, folder: Path) -> RunPlan:
        uses_slurm = self._spec.kind != "local"
        return RunPlan(workload, self._spec.site, folder, self.folder / "code", uses_slurm)

    def _queue_path(self, submitted: float, request_id: str) -> Path:
        return self.folder / "queue" / f"{submitted:.3f}-{request_id}.json"


def _is_idle(folder: Path) -> bool:
    outcome = read_outcome(folder)
    return not outcome or "finished" in outcome
