"""Keep one job alive for an allocation: submit it once, follow it, and replace it if need be."""

from __future__ import annotations

import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from leverbook.errors import InputError
from leverbook.files import read_stored, write_json, write_text
from leverbook.jobs import preflight, slurm
from leverbook.jobs.backends import Job, back_end
from leverbook.jobs.failures import EXCERPT_LINES, by_state, tail
from leverbook.jobs.script import JobSpec, is_staged, render_script, sbatch_flags, stage_code
from leverbook.jobs.slurm import GONE, UNKNOWN, JobStatus
from leverbook.onnode.records import public_script
from leverbook.runs import Failure
from leverbook.text.hosts import collect_hosts

FORMAT = 1
FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 2.0, 60.0
# How long a job may be missing, or the scheduler silent, before we stop waiting for word of it.
PATIENCE_SECONDS = {GONE: 60.0, UNKNOWN: 3600.0}
# How long a job may take to show after an sbatch that gave no answer has ended.
SUBMISSION_SECONDS = 15.0
ENDING_SECONDS = 30.0
_NEVER_STARTS = re.compile(
    r"Partition(NodeLimit|TimeLimit|Config)|BadConstraints|Invalid(Account|QOS)"
    r"|DependencyNeverSatisfied|(QOS|Assoc)Max\w+PerJob\w*"
)


class AllocationError(Exception):
    """No nodes could be had."""

    def __init__(self, failure: Failure, status: JobStatus) -> None:
        super().__init__(failure.message)
        self.failure, self.status = failure, status


class _Stored(msgspec.Struct):
    jobs: list[Job]
    bad_nodes: dict[str, str]
    replacements: int


def _as_path(_kind: type, text: str) -> Path:
    return Path(text)


class JobMonitor:
    def __init__(self, spec: JobSpec, folder: Path, tell: Callable[[str], object]) -> None:
        self.spec, self.folder, self.tell = spec, folder, tell
        self.outline: Sequence[str] = ()
        self.jobs: list[Job] = []
        self.bad_nodes: dict[str, str] = {}
        self._replacements = 0
        self._may_be_outdated = (folder / "allocation.json").exists()
        if self._may_be_outdated:
            self._load(folder / "allocation.json")

    def _load(self, path: Path) -> None:
        try:
            stored = msgspec.convert(read_stored(path, FORMAT), _Stored, dec_hook=_as_path)
            self.jobs = [replace(job, folder=self.folder / job.folder) for job in stored.jobs]
        except msgspec.ValidationError as error:
            raise InputError(
                f"{path}: is damaged ({error}); cancel its job if that still runs, and remove it."
            ) from None
        self.bad_nodes, self._replacements = stored.bad_nodes, stored.replacements

    def retire_outdated(self) -> None:
        """Let a job that another release started finish its queue and end: it may misread ours."""
        is_outdated = self._may_be_outdated and not is_staged(self.folder / "code")
        self._may_be_outdated = False
        if is_outdated and self.jobs and not self.job.state:
            self._watch(lambda: not any(self.folder.glob("queue/*")))
            if not self.status().has_ended:
                self.end("release")

    def save(self) -> None:
        jobs = [asdict(job) | {"folder": job.folder.name} for job in self.jobs]
        record = {"jobs": jobs, "bad_nodes": self.bad_nodes, "replacements": self._replacements}
        write_json(self.folder / "allocation.json", {"format": FORMAT, **record})

    def hide_secrets(self) -> None:
        """Take them out of each script that has been read: `setup` lines may hold some."""
        for job in self.jobs:
            if (job.state or job.read("started")) and (script := job.read("batch.sh")):
                write_text(job.folder / "batch.sh", public_script(script) + "\n")

    @property
    def job(self) -> Job:
        return self.jobs[-1]

    def has(self, name: str) -> bool:
        """Whether the current job's folder holds a file. Listed, as NFS caches a miss."""
        return bool(self.jobs) and name in os.listdir(self.job.folder)

    def status(self) -> JobStatus:
        job = self.job
        job.job_id = job.job_id or (job.read("started") or "").partition(" ")[0] or None
        status = back_end(job.kind).status(job)
        if status.state in PATIENCE_SECONDS and (state := job.recorded_state()):
            status = replace(status, state=state)
        job.job_id = job.job_id or status.job_id
        if status.has_ended and not job.state:
            job.state = status.state
            self.save()
        return status

    def ensure(self) -> None:
        """Make sure that there is a job that can take new work."""
        self.retire_outdated()
        if self.jobs and not self.job.state and not (self.has("release") or self.has("cancel")):
            status = self.status()
            if not (
                status.has_ended or self.has("exit") or (status.state == GONE and status.job_id)
            ):
                return
        self._replacements = 0
        self._submit()

    def wait_until(self, is_done: Callable[[], bool], has_begun: Callable[[], bool]) -> JobStatus:
        """Wait for some work. A job that ends before the work has begun is replaced, or raises."""
        while True:
            if not self.jobs:
                self._submit()
            status = self._watch(is_done)
            if is_done() or has_begun():
                return status
            self._replace(status)

    def _watch(self, is_done: Callable[[], bool]) -> JobStatus:
        """Look at the job's files often and ask the scheduler seldom, until either answers."""
        began = answered = time.monotonic()
        interval, ask_at, is_ending = FIRST_POLL_SECONDS, began + FIRST_POLL_SECONDS, False
        told, was = "running" if self.has("ready.json") else "", ""
        while not is_done():
            now = time.monotonic()
            if told != "running" and self.has("ready.json"):
                told = "running"
                if self.job.kind != "local":
                    self.tell(f"Job {self.job.job_id} has its nodes.")
            if not is_ending and self.has("exit"):
                is_ending, interval, ask_at = True, 0.2, now
            if now >= ask_at:
                status = self.status()
                # An hour's outage is not an hour for which the job was missing.
                if status.state not in PATIENCE_SECONDS or status.state != was:
                    answered = now
                was = status.state
                if status.has_ended or self._should_give_up(status, now - answered):
                    return status
                told = self._report_wait(status, told)
                # Asking about a process of this machine troubles nobody.
                longest = LONGEST_POLL_SECONDS if self.job.kind == "sbatch" else FIRST_POLL_SECONDS
                interval = min(longest, interval * 1.5)
                ask_at = time.monotonic() + interval
            time.sleep(min(1.0, 0.05 + (now - began) / 100))
        return JobStatus("RUNNING", self.job.job_id)

    def _should_give_up(self, status: JobStatus, silent_s: float) -> bool:
        if status.state == GONE and not self.job.job_id:
            return silent_s > (
                PATIENCE_SECONDS[GONE] if self.job.is_accepted else SUBMISSION_SECONDS
            )
        if status.state == "PENDING":
            return bool(_NEVER_STARTS.match(status.reason))
        return silent_s > PATIENCE_SECONDS.get(status.state, float("inf"))

    def _report_wait(self, status: JobStatus, told: str) -> str:
        if status.state == "PENDING" and status.reason != "None":
            news = f"Job {status.job_id} waits in the queue ({status.reason})."
        elif status.state == UNKNOWN:
            news = f"There is no word of the job ({status.reason}); still waiting."
        else:
            return told
        if news != told:
            self.tell(news)
        return news

    def _replace(self, status: JobStatus) -> None:
        """Submit again if the job's end was no fault of the request's, and not too often."""
        failure = self._explain(status)
        if not status.has_ended:
            # Should it turn up after all, it leaves the work to the job that replaced it.
            (self.job.folder / "release").touch()
            back_end(self.job.kind).cancel(self.job)
            self.job.state = "CANCELLED"
        if failure.blame == "node":
            for host in failure.nodes:
                self.bad_nodes.setdefault(host, "failed under a job")
        self.save()
        can_retry = failure.blame == "node" or failure.cause == "unserved"
        if not can_retry or self._replacements >= self.spec.site.resubmits + (not self.job.job_id):
            raise AllocationError(failure, status)
        self._replacements += 1
        self.tell(failure.message)
        try:
            self._submit()
        except AllocationError as error:
            message = f"{failure.message} No other job could be submitted: {error}"
            raise AllocationError(replace(failure, message=message), status) from None

    def _explain(self, status: JobStatus) -> Failure:
        job, log = self.job, tail(self.job.folder / "job.log")
        excerpt = "\n".join(log.splitlines()[-EXCERPT_LINES:])
        if broken := dict(re.findall(r"^leverbook: broken node (\S+): (.*)$", log, re.M)):
            if path := self._missing_everywhere(broken):
                message = (
                    f"{path} is on no node of job {job.job_id}, nor on this machine; "
                    f"correct it in {self.spec.site.source}."
                )
                return Failure("site", "setup", message, excerpt=excerpt)
            self.bad_nodes |= broken
            reasons = "; ".join(f"{host} {reason}" for host, reason in list(broken.items())[:8])
            message = f"Job {job.job_id} found broken nodes and ended with exit 42: {reasons}."
            return Failure("node", "broken_nodes", message, list(broken), excerpt)
        if failure := by_state(status, excerpt):
            return failure
        if status.state == "PENDING":
            message = f"The job can never start ({status.reason}), so it was cancelled."
            return Failure("scheduler", "rejected", message)
        was_never_taken = status.state == GONE and not (job.job_id or job.is_accepted)
        if status.state == "COMPLETED" or was_never_taken:
            return Failure("scheduler", "unserved", "The last job never came to this work.")
        if not status.has_ended:
            message = f"The scheduler has no word of job {job.job_id or job.name}."
            return Failure("scheduler", "lost", message)
        if not self.has("started") and status.nodes:
            host = status.nodes[0]
            self.bad_nodes[host] = f"cannot write {self.folder}"
            message = f"{host} cannot write {self.folder}. Every node must share that folder."
            return Failure("node", "broken_nodes", message, [host], excerpt)
        said = re.findall("^leverbook: (.*)$", log, re.M)
        message = f"The job failed before the workload: {said[-1] if said else 'see its log'}."
        return Failure("site", "setup", message, excerpt=excerpt)

    def _missing_everywhere(self, broken: dict[str, str]) -> str | None:
        """A misspelt path is no reason to shun a node, or to queue again."""
        reason, *others = set(broken.values())
        path = reason.removeprefix("cannot read ")
        is_common = not others and len(broken) == self.spec.workload.nodes and path != reason
        return path if is_common and not os.path.exists(path) else None

    def _submit(self) -> None:
        exclude = list(dict.fromkeys([*self.spec.exclude, *self.bad_nodes]))
        spec = replace(self.spec, exclude=exclude)
        try:
            if self.jobs or self.bad_nodes:
                preflight.check_nodes(spec)
        except InputError as error:
            failure = Failure("scheduler", "rejected", str(error))
            raise AllocationError(failure, JobStatus("FAILED")) from None
        name, folder = f"leverbook-{secrets.token_hex(5)}", self.folder / str(len(self.jobs) + 1)
        stage_code(self.folder / "code")
        (self.folder / "queue").mkdir(mode=0o700, exist_ok=True)
        script = render_script(spec, name, folder, self.outline)
        write_text(folder / "batch.sh", script, keep_secrets=True)
        job = Job(name, spec.kind, folder, time.time(), socket.gethostname(), cluster=spec.cluster)
        self.jobs.append(job)
        self.save()
        try:
            flags = [word for flag in sbatch_flags(spec, name) for word in flag]
            back_end(spec.kind).submit(job, flags)
        except slurm.Rejected as error:
            job.state = "FAILED"
            message = f"SLURM refused the job: {' '.join(str(error).split())}"
            raise AllocationError(
                Failure("scheduler", "rejected", message), JobStatus("FAILED")
            ) from None
        finally:
            self.save()
        if spec.kind == "sbatch":
            without = f", without {collect_hosts(self.bad_nodes)}" if self.bad_nodes else ""
            self.tell(f"Submitted job {job.job_id or name}{without}.")

    def end(self, order: str, has_stopped: Callable[[], bool] = lambda: True) -> JobStatus:
        """Tell the node agent to `release` or `cancel`, then make sure that the job ends."""
        (self.job.folder / order).touch()
        deadline = time.monotonic() + ENDING_SECONDS
        # A node agent that has the time stops the collectors properly; scancel would not leave it.
        while self.has("ready.json") and not self.has("exit") and time.monotonic() < deadline:
            if order == "cancel" and has_stopped():
                break
            time.sleep(0.05)
        if not self.has("exit"):
            back_end(self.job.kind).cancel(self.job)
        return self.settle(10.0)

    def settle(self, patience_s: float = ENDING_SECONDS) -> JobStatus:
        """Wait a little for a job that is ending to have ended."""
        deadline, pause = time.monotonic() + patience_s, 0.05
        while not (status := self.status()).has_ended and time.monotonic() < deadline:
            if status.state in PATIENCE_SECONDS:
                break
            time.sleep(pause := min(4.0, pause * 2))
        if (
            not status.has_ended
            and status.state != "RUNNING"
            and (state := self.job.recorded_state())
        ):
            return replace(status, state=state)
        return status
