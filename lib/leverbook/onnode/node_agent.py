"""Hold a job's nodes and serve the requests in its queue, whether or not the launcher lives.

Usage: node_agent ATTEMPT_FOLDER IDLE_SECONDS BACK_END HOST...
"""

from __future__ import annotations

import contextlib
import os
import queue
import re
import signal
import socket
import sys
import time
import traceback
from typing import IO, Any

from .records import read_json, write_json
from .tasks import GRACE_SECONDS, Tasks, free_port

POLL_SECONDS = 0.05
# Enough to copy an overlay and start the companions.
ESCORT_SECONDS = 900
SCANCEL_SECONDS = 30
BROKEN_NODES = 42


class Holder:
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
        request = read_json(path)
        target = os.path.join(request["folder"], "outcome.json")
        hosts = request.get("hosts") or self.hosts[: request["nodes"]]
        outcome: dict[str, Any] = {"job_id": os.environ["LEVERBOOK_JOB_ID"], "nodes": hosts}
        outcome.update(attempt=self.attempt, begun=time.time(), messages=[])
        if not os.path.exists(target):
            write_json(target, outcome)
            serve = self._run if request["kind"] == "run" else self._errand
            try:
                with open(os.path.join(request["folder"], request["log"]), "ab") as log:
                    serve(request, path, outcome, log)
            except Exception:
                outcome.update(ending="fault", detail=traceback.format_exc())
            write_json(target, dict(outcome, finished=time.time()))
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)
        # A cancelled job waits for scancel, so that the scheduler's record says so too.
        if not request.get("is_last") or self._is_told("cancel"):
            return None
        code = outcome.get("exit_code")
        return 1 if code in (None, BROKEN_NODES) else code

    def _flags(self, request: dict[str, Any], name: str) -> list[str] | None:
        return request[name] if self.uses_slurm else None

    def _master(self, host: str, port: int) -> str:
        return f"{host if self.uses_slurm else '127.0.0.1'}:{port}"

    def _errand(
        self, request: dict[str, Any], path: str, outcome: dict[str, Any], log: IO[bytes]
    ) -> None:
        hosts, flags = outcome["nodes"], self._flags(request, "node_flags")
        master = self._master(hosts[0], free_port())
        tasks = Tasks("node_command", path, hosts, 1, flags, log, master, talks=True)
        self._hear(tasks, outcome, "done", request["time_s"] + 2 * GRACE_SECONDS)
        tasks.end(patience_s=2)

    def _run(
        self, request: dict[str, Any], path: str, outcome: dict[str, Any], log: IO[bytes]
    ) -> None:
        hosts, flags = outcome["nodes"], self._flags(request, "node_flags")
        escorts = Tasks("supervisor", path, hosts, 1, flags, log, talks=True)
        try:
            silent = self._hear(escorts, outcome, "ready", ESCORT_SECONDS)
            if ending := self._interruption():
                outcome["ending"] = ending
            elif silent or any("failure" in message for message in outcome["messages"]):
                outcome.update(ending="unprepared", silent=silent)
            else:
                first = next(message for message in outcome["messages"] if message.get("port"))
                master = self._master(first["host"], first["port"])
                flags = self._flags(request, "rank_flags")
                outcome["started"] = time.time()
                ranks = Tasks("rank", path, hosts, request["tasks_per_node"], flags, log, master)
                try:
                    outcome["ending"] = self._follow(ranks, request, outcome["begun"])
                    outcome.update(ended=time.time(), exit_code=ranks.exit_code())
                    if self.uses_slurm and outcome["exit_code"]:
                        outcome["exit_code"] = _first_failure(log.name) or outcome["exit_code"]
                    if outcome["ending"] == "stalled":
                        escorts.tell("dump")
                        self._hear(escorts, outcome, "dumped", 60)
                finally:
                    ranks.end()
        finally:
            escorts.tell("stop")
            self._hear(escorts, outcome, "done", ESCORT_SECONDS, is_patient=True)
            escorts.end(patience_s=2)

    def _interruption(self) -> str | None:
        if self.is_signalled:
            return "signalled"
        return "cancelled" if self._is_told("cancel") else None

    def _hear(
        self,
        tasks: Tasks,
        outcome: dict[str, Any],
        word: str,
        seconds: float,
        is_patient: bool = False,
    ) -> list[str]:
        """Collect messages until every node has sent `word`; return those that did not."""
        deadline = time.monotonic() + seconds
        while True:
            heard = {m["host"] for m in outcome["messages"] if word in m or "done" in m}
            silent = [host for host in outcome["nodes"] if host not in heard]
            if not silent or time.monotonic() > deadline:
                return silent
            if not is_patient and self._interruption():
                return silent
            with contextlib.suppress(queue.Empty):
                if (message := tasks.messages.get(timeout=0.5)) is None:
                    tasks.messages.put(None)
                    return silent
                outcome["messages"].append(message)

    def _follow(self, ranks: Tasks, request: dict[str, Any], begun: float) -> str:
        """Wait for the ranks, and return why the wait ended."""
        written, grew_at, looked_at = 0, time.time(), 0.0
        while ranks.exit_code() is None and not self.is_signalled:
            time.sleep(POLL_SECONDS)
            if (now := time.time()) - looked_at < 0.5:
                continue
            looked_at = now
            if ending := self._interruption():
                return ending
            if request["time_s"] and now - begun > request["time_s"]:
                return "time_limit"
            # Seldom: on a parallel file system each look costs a call for every rank.
            if request["stall_s"] and now - grew_at > request["stall_s"] / 8:
                size = _bytes_written(request["folder"])
                if size != written:
                    written, grew_at = size, now
                elif now - grew_at > request["stall_s"]:
                    return "stalled"
                looked_at += min(2.0, request["stall_s"] / 50)
        return "signalled" if self.is_signalled else "exited"


def _first_failure(srun_log: str) -> int | None:
    """srun's own exit code is the highest of all, often that of a rank which it then killed."""
    with open(srun_log, errors="replace") as log:
        found = re.search(r"^srun: error: .*?: tasks? [\d,-]+: (.*)", log.read(), re.M)
    said = found[1].replace(" (core dumped)", "") if found else ""
    if said.startswith("Exited with exit code "):
        return int(said.split()[4])
    return next((128 + number for number in range(1, 32) if signal.strsignal(number) == said), None)


def _bytes_written(folder: str) -> int:
    """A run makes progress while any rank steps or prints."""
    total = 0
    for name, prefix in (("ranks", ""), ("logs", "rank-")):
        for entry in os.scandir(os.path.join(folder, name)):
            if entry.name.startswith(prefix):
                with contextlib.suppress(FileNotFoundError):
                    total += entry.stat().st_size
    return total


def main(attempt: str, idle_seconds: str, back_end: str, *hosts: str) -> int:
    holder = Holder(attempt, back_end == "slurm", list(hosts) or [socket.gethostname()])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(holder, "is_signalled", True))
    code = 1
    try:
        write_json(os.path.join(attempt, "ready.json"), {"nodes": holder.hosts})
        code = holder.serve(float(idle_seconds))
    finally:
        write_json(os.path.join(attempt, "exit"), code)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
