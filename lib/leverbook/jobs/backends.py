"""The two ways to start a batch script and learn what became of it."""

from __future__ import annotations

import os
import re
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import psutil

from leverbook.environment import users_environment
from leverbook.jobs import slurm
from leverbook.jobs.site import Site
from leverbook.jobs.slurm import GONE, UNKNOWN, JobStatus
from leverbook.text.hosts import expand_hosts

Kind = Literal["sbatch", "salloc", "local"]


@dataclass
class Job:
    """One submission. It is on disk, with no id yet, before anything is submitted."""

    name: str
    kind: Kind
    folder: Path
    submitted: float
    submit_host: str
    job_id: str | None = None
    cluster: str | None = None
    state: str | None = None
    # sbatch succeeded, whether or not its answer held an id.
    is_accepted: bool = False

    def read(self, name: str) -> str | None:
        """Return one of the small files that the job writes about itself."""
        try:
            return (self.folder / name).read_text(errors="replace").strip()
        except OSError:
            return None

    def recorded_state(self) -> str | None:
        """Return the end state that the job's own files show, for when nobody else knows."""
        log = self.read("job.log") or ""
        if found := re.search(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+(?: DUE TO (\w+))?", log):
            states = {"TIME": "TIMEOUT", "NODE": "NODE_FAIL", "PREEMPTION": "PREEMPTED"}
            return states.get(found[1], "CANCELLED")
        if code := self.read("exit"):
            return {"0": "COMPLETED", "143": "CANCELLED"}.get(code, "FAILED")
        return None


class BackEnd(Protocol):
    def submit(self, job: Job, flags: Sequence[str]) -> None: ...

    def status(self, job: Job) -> JobStatus: ...

    def cancel(self, job: Job) -> bool: ...


class Batch:
    """A job of our own in SLURM's queue."""

    def submit(self, job: Job, flags: Sequence[str]) -> None:
        # The flags are in the script too, but there SBATCH_* variables would beat them.
        log = str(job.folder / "job.log").replace("%", "%%")
        found = slurm.submit(
            [*flags, f"--output={log}"], job.folder / "batch.sh", users_environment()
        )
        if found:
            job.job_id, job.cluster, job.is_accepted = found[0], found[1] or job.cluster, True

    def status(self, job: Job) -> JobStatus:
        if not job.job_id and _is_being_submitted(job):
            return JobStatus(UNKNOWN, reason="its sbatch has not ended")
        return slurm.status(job.name, job.job_id, job.cluster)

    def cancel(self, job: Job) -> bool:
        return slurm.cancel(job.name, job.cluster)


class Detached:
    """A process of this machine that outlives the launcher. In an salloc, it calls srun."""

    def submit(self, job: Job, flags: Sequence[str]) -> None:
        with (job.folder / "job.log").open("ab") as log:
            process = subprocess.Popen(
                ["bash", str(job.folder / "batch.sh")],
                cwd=job.folder,
                env=users_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        job.job_id = os.environ["SLURM_JOB_ID"] if job.kind == "salloc" else f"local-{process.pid}"

    def status(self, job: Job) -> JobStatus:
        if self._process(job):
            return JobStatus("RUNNING", job.job_id)
        if state := job.recorded_state():
            return JobStatus(state, job.job_id)
        if job.submit_host != socket.gethostname():
            return JobStatus(UNKNOWN, job.job_id, reason=f"it was started on {job.submit_host}")
        return JobStatus("FAILED" if job.read("started") else GONE, job.job_id)

    def cancel(self, job: Job) -> bool:
        if process := self._process(job):
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGTERM)
        return job.submit_host == socket.gethostname()

    def _process(self, job: Job) -> psutil.Process | None:
        with suppress(psutil.Error, ValueError):
            process = psutil.Process(int((job.read("started") or "").rpartition(" ")[2]))
            # A process id is used again, in time. While a process execs, it shows no command.
            words = process.cmdline()
            is_ours = any(str(job.folder) in word for word in words) or not words
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def _is_being_submitted(job: Job) -> bool:
    """An sbatch outlives a killed launcher, and retries for minutes at a busy controller."""
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return any(f"--job-name={job.name}" in words for words in commands)


def back_end(kind: Kind) -> BackEnd:
    return Batch() if kind == "sbatch" else Detached()


def choose_kind(site: Site, nodes: int) -> Kind:
    hosts = own_allocation()
    if site.scheduler == "slurm":
        return "salloc" if hosts else "sbatch"
    # With no site file, several nodes can only mean those that the user already holds.
    return "salloc" if hosts and nodes > 1 and site.path is None else "local"


def own_allocation() -> list[str]:
    """Return the nodes of the job that the user is inside, if there is one."""
    is_inside = os.environ.get("SLURM_JOB_ID")
    return expand_hosts([os.environ.get("SLURM_JOB_NODELIST", "")]) if is_inside else []
