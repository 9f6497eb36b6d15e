"""Watch the nodes under a command that starts its own ranks. Nothing here may fail the command."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from leverbook.environment import users_environment
from leverbook.files import write_json
from leverbook.jobs import slurm
from leverbook.jobs.backends import own_allocation
from leverbook.jobs.workload import Workload
from leverbook.onnode.request import Request
from leverbook.onnode.tasks import Tasks, module_command
from leverbook.text.hosts import collect_hosts

ANSWER_SECONDS = 60
# Before it, a step of ours would keep the memory and the GPUs from the user's own srun.
_FIRST_SHARING_RELEASE = (22, 5)


def nodes_to_watch(workload: Workload) -> list[str]:
    """Return the allocation's nodes if the command may reach them, or none for this machine."""
    hosts = own_allocation()
    may_spread = "job" in workload.launcher_scopes or workload.runs_shell
    is_elsewhere = [_short(host) for host in hosts] != [_short(socket.gethostname())]
    is_needed = hosts and may_spread and is_elsewhere
    return hosts if is_needed and slurm.release() >= _FIRST_SHARING_RELEASE else []


class Supervisors:
    """One process on each node, which records its platform and telemetry and asks for dumps."""

    def __init__(self, request: Request, code: Path, hosts: list[str], job_id: str) -> None:
        self._folder, self._code, self._hosts = Path(request.folder), code, hosts
        self._request = replace(request, argv=[], env={})
        self._env = users_environment() | {"LEVERBOOK_JOB_ID": job_id}
        self.warnings: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        write_json(self._code.parent / "request.json", self._request, keep_secrets=True)
        self._tasks = self._start(self._hosts)
        if (silent := self._tasks.wait_for("ready", ANSWER_SECONDS)) and self._hosts:
            warning = (
                f"There is no telemetry from {collect_hosts(silent)}, where Leverbook could not "
                f"start; see logs/launcher.log. Every node must share {self._folder}."
            )
            self.warnings.append({"warning": warning})
            if silent == self._hosts:
                self._tasks.end()
                self._tasks = self._start([])
                self._tasks.wait_for("ready", ANSWER_SECONDS)
            else:
                self._tasks.hosts = [host for host in self._hosts if host not in silent]
        return self

    def __exit__(self, *_: object) -> None:
        self._tasks.tell("stop")
        self._tasks.wait_for("done", ANSWER_SECONDS)
        self._tasks.end(patience_s=2)
        self.warnings += [message for message in self._tasks.messages if "warning" in message]

    def ask(self, order: str) -> list[Any]:
        return self._tasks.ask(order, ANSWER_SECONDS)

    def sum_of(self, order: str) -> dict[str, int]:
        """Return the sums of the nodes' answers, or nothing if part of the job is out of sight."""
        answers, total = self.ask(order), Counter[str]()
        for answer in answers:
            total.update(answer)
        return dict(total) if len(answers) >= len(self._hosts) else {}

    def keep_only(self, rank_hosts: Sequence[str | None]) -> list[str]:
        """Return the nodes that ran ranks, and drop the records of those that stood idle."""
        watched = {_short(host): host for host in self._tasks.hosts}
        used = list(dict.fromkeys(_short(host) for host in rank_hosts if host))
        if not used or (self._hosts and not watched.keys() & set(used)):
            # SLURM may know the nodes by other names than their own.
            return self._tasks.hosts
        for name in watched.keys() - set(used):
            for part in ("telemetry", "platform"):
                for path in (self._folder / part).glob(f"{watched[name]}.*"):
                    path.unlink()
        return [watched.get(name, name) for name in used]

    def _start(self, hosts: list[str]) -> Tasks:
        path = str(self._code.parent / "request.json")
        argv = module_command("supervisor", path, "leave-processes", code=str(self._code))
        flags = self._request.node_flags if hosts else None
        with (self._folder / "logs" / "launcher.log").open("ab") as log:
            hosts = hosts or [socket.gethostname()]
            return Tasks(argv, hosts, 1, flags, log, talks=True, env=self._env)


def _short(host: str) -> str:
    return host.partition(".")[0]
