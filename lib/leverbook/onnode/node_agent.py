"""Hold a job's nodes and serve the requests in its queue, whether or not the launcher lives.

Usage: node_agent ATTEMPT_FOLDER IDLE_SECONDS BACK_END HOST...
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import sys
import time
import traceback
from typing import IO, Any

from .job_environment import VARIABLES
from .records import write_json
from .request import Request, read_request
from .stalls import ProgressWatch
from .tasks import CODE, GRACE_SECONDS, Tasks, free_port, module_command

POLL_SECONDS = 0.05
# Enough to copy an overlay and start the sidecars.
SIDECAR_SECONDS = 900
SCANCEL_SECONDS = 30
BROKEN_NODES = 42
DUMP_SECONDS = 60
# What a script says that takes for granted that it is one rank of a job.
_WANTS_RANK = re.compile(
    r"(KeyError: '|environment variable )((LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_)"
    r"|(RANK|WORLD_SIZE|MASTER_\w+): (unbound variable|parameter)"
    r"|environ.*(RANK|WORLD_SIZE).*\n(.*\^.*\n)?TypeError"
    r"|Default process group has not been initialized|No module named 'mpi4py'"
)
_RAN_AS_RANK = (
    "The script failed without RANK and its kin, so it was started again with them; "
    "add `once_per: rank` to the workload to spare the first attempt."
)


class NodeAgent:
    def __init__(self, attempt: str, uses_slurm: bool, hosts: list[str]) -> None:
        self.attempt, self.uses_slurm, self.hosts = attempt, uses_slurm, hosts
        self.is_signalled = False

    def serve(self, idle_seconds: float) -> int:
        queued = os.path.join(os.path.dirname(self.attempt), "queue")
        idle_since = time.monotonic()
        while not self.is_signalled and not self._is_told("release"):
            names = sorted(name for name in os.listdir(queued) if name[0] != ".")
            if names and not self._is_told("cancel"):
                code = self._serve_one(os.path.join(queued, names[0]))
                if code is not None:
                    return code
                idle_since = time.monotonic()
                continue
            idle = time.monotonic() - idle_since
            if idle > (SCANCEL_SECONDS if self._is_told("cancel") else idle_seconds):
                break
            time.sleep(min(1.0, POLL_SECONDS + idle / 20))
        return 128 + signal.SIGTERM if self.is_signalled else 0

    def _is_told(self, order: str) -> bool:
        # A listing, because NFS remembers for a while that a name was missing.
        return order in os.listdir(self.attempt)

    def _serve_one(self, path: str) -> int | None:
        """Return the job's exit code if this request is its last."""
        request = read_request(path)
        target = os.path.join(request.folder, "outcome.json")
        hosts = request.hosts or self.hosts[: request.nodes]
        outcome: dict[str, Any] = {"job_id": os.environ["LEVERBOOK_JOB_ID"], "nodes": hosts}
        outcome.update(attempt=self.attempt, begun=time.time(), messages=[])
        if not os.path.exists(target):
            write_json(target, outcome)
            serve = self._run if request.kind == "run" else self._command
            try:
                with open(os.path.join(request.folder, request.log), "ab") as log:
                    serve(request, path, outcome, log)
            except Exception:
                outcome.update(ending="fault", detail=traceback.format_exc())
            write_json(target, dict(outcome, finished=time.time()))
        for used in (path, os.path.join(CODE, VARIABLES)):
            with contextlib.suppress(FileNotFoundError):
                os.remove(used)
        # A cancelled job waits for scancel, so that the scheduler's record says so too.
        if not request.is_last or self._is_told("cancel"):
            return None
        code = outcome.get("exit_code")
        return 1 if code in (None, BROKEN_NODES) else code

    def _master(self, host: str, port: int) -> str:
        return f"{host if self.uses_slurm else '127.0.0.1'}:{port}"

    def _start(
        self,
        request: Request,
        module: list[str],
        hosts: list[str],
        log: IO[bytes],
        master: str,
    ) -> Tasks:
        """Start the tasks that run the request's own command."""
        is_run, container, env = request.kind == "run", request.container, dict(os.environ)
        flags = request.rank_flags if is_run else request.node_flags
        argv = module_command(*module)
        if container and container.runtime == "pyxis":
            flags, argv = [*flags, *container.argv], module_command(*module, python="python3")
            # Pyxis passes on our variables, and the host's packages are for another Python.
            env.pop("PYTHONPATH", None)
        uses_srun = self.uses_slurm and request.once_per != "job"
        count = 1 if request.once_per == "job" else request.tasks_per_node
        return Tasks(argv, hosts, count, flags if uses_srun else None, log, master, not is_run, env)

    def _command(
        self, request: Request, path: str, outcome: dict[str, Any], log: IO[bytes]
    ) -> None:
        master = self._master(outcome["nodes"][0], free_port())
        tasks = self._start(request, ["node_command", path], outcome["nodes"], log, master)
        outcome["messages"] = tasks.messages
        tasks.wait_for("done", (request.time_s or 0) + 2 * GRACE_SECONDS, self._interruption)
        tasks.end(patience_s=2)

    def _run(self, request: Request, path: str, outcome: dict[str, Any], log: IO[bytes]) -> None:
        hosts, flags = outcome["nodes"], request.node_flags if self.uses_slurm else None
        supervisors = Tasks(module_command("supervisor", path), hosts, 1, flags, log, talks=True)
        outcome["messages"] = messages = supervisors.messages
        try:
            silent = supervisors.wait_for("ready", SIDECAR_SECONDS, self._interruption)
            if ending := self._interruption():
                outcome["ending"] = ending
            elif silent or any("failure" in message for message in messages):
                outcome.update(ending="unprepared", silent=silent)
            else:
                self._run_ranks(request, ["rank", path], outcome, log, supervisors)
                if outcome["exit_code"] and _clear_for_second_attempt(request):
                    messages.append({"host": hosts[0], "warning": _RAN_AS_RANK})
                    log.truncate(0)
                    self._run_ranks(request, ["rank", path, "as-rank"], outcome, log, supervisors)
        finally:
            supervisors.tell("stop")
            supervisors.wait_for("done", SIDECAR_SECONDS)
            supervisors.end(patience_s=2)

    def _run_ranks(
        self,
        request: Request,
        module: list[str],
        outcome: dict[str, Any],
        log: IO[bytes],
        supervisors: Tasks,
    ) -> None:
        first = next(message for message in supervisors.messages if message.get("port"))
        outcome["started"] = time.time()
        master = self._master(first["host"], first["port"])
        ranks = self._start(request, module, outcome["nodes"], log, master)
        try:
            outcome["ending"] = ending = self._follow(ranks, request, outcome["begun"])
            outcome.update(ended=time.time(), exit_code=ranks.exit_code())
            if self.uses_slurm and outcome["exit_code"]:
                outcome["exit_code"] = _first_failure(log.name) or outcome["exit_code"]
            if ending in ("stalled", "time_limit") or (ending == "exited" and ranks.exit_code()):
                supervisors.ask("dump", DUMP_SECONDS)
        finally:
            ranks.end()

    def _interruption(self) -> str | None:
        if self.is_signalled:
            return "signalled"
        return "cancelled" if self._is_told("cancel") else None

    def _follow(self, ranks: Tasks, request: Request, begun: float) -> str:
        """Wait for the ranks, and return why the wait ended."""
        stall_s = request.stall_s or float("inf")
        progress, looked_at = ProgressWatch(request.folder, min(60.0, stall_s / 8)), 0.0
        while ranks.exit_code() is None and not self.is_signalled:
            time.sleep(POLL_SECONDS)
            if (now := time.time()) - looked_at < 0.5:
                continue
            looked_at = now
            if ending := self._interruption():
                return ending
            if request.time_s and now - begun > request.time_s:
                return "time_limit"
            if progress.quiet_seconds() > stall_s:
                return "stalled"
        return "signalled" if self.is_signalled else "exited"


def _clear_for_second_attempt(request: Request) -> bool:
    """If a lone process failed for want of a rank's variables, set its traces aside."""
    log = os.path.join(request.folder, "logs", "rank-0.log")
    if request.once_per != "process" or not os.path.exists(log):
        return False
    with open(log, "rb") as file:
        file.seek(max(0, os.path.getsize(log) - 8192))
        if not _WANTS_RANK.search(file.read().decode(errors="replace")):
            return False
    os.replace(log, os.path.join(request.folder, "logs", "first-attempt.log"))
    for entry in os.scandir(os.path.join(request.folder, "ranks")):
        if entry.name.endswith(".jsonl"):
            os.remove(entry.path)
    return True


def _first_failure(srun_log: str) -> int | None:
    """srun's own exit code is the highest of all, often that of a rank which it then killed."""
    with open(srun_log, errors="replace") as log:
        found = re.search(r"^srun: error: .*?: tasks? [\d,-]+: (.*)", log.read(), re.M)
    said = found[1].replace(" (core dumped)", "") if found else ""
    if said.startswith("Exited with exit code "):
        return int(said.split()[4])
    return next((128 + number for number in range(1, 32) if signal.strsignal(number) == said), None)


def main(attempt: str, idle_seconds: str, back_end: str, *hosts: str) -> int:
    agent = NodeAgent(attempt, back_end == "slurm", list(hosts) or [socket.gethostname()])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(agent, "is_signalled", True))
    code = 1
    try:
        write_json(os.path.join(attempt, "ready.json"), {"nodes": agent.hosts})
        code = agent.serve(float(idle_seconds))
    finally:
        write_json(os.path.join(attempt, "exit"), code)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
