"""Look after a run on one node: start and stop its sidecars, dump stacks, and tidy up."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from typing import Any, Callable, Iterator

from . import activity
from .dumps import ask_for_dumps
from .records import STACK_SIGNAL, host_name
from .request import Request, Sidecar, read_request
from .tasks import adopt_task_variables, end_processes, free_port, report

COMMAND_SECONDS = 300
REFUSAL = 2
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID")


class RunningSidecar:
    def __init__(self, spec: Sidecar, folder: str) -> None:
        self._spec, self._folder = spec, folder
        self._log = os.path.join(folder, "logs", f"{spec.name}-{host_name()}.log")
        self._background: list[subprocess.Popen[bytes]] = []

    def start(self) -> bool:
        """Return whether the run may go on."""
        for path, text in self._spec.files.items():
            target = os.path.join(self._folder, _fill(path))
            os.makedirs(os.path.dirname(target), exist_ok=True)
            scratch = f"{target}.{host_name()}"
            with open(scratch, "w", encoding="utf-8") as file:
                file.write(_fill(text))
            os.replace(scratch, target)
        for argv in self._spec.before:
            code = self._run(argv)
            if code and self._spec.required:
                cause = "refused" if code == REFUSAL else "sidecar"
                report(failure=cause, name=self._spec.name, detail=self._last_line())
                return False
            if code:
                self._warn("did not start")
                return True
        self._background = list(filter(None, map(self._spawn, self._spec.beside)))
        return True

    def stop(self) -> None:
        died = len(self._background) < len(self._spec.beside)
        if died or any(process.poll() for process in self._background):
            self._warn("did not last to the end of the run")
        for argv in self._spec.after:
            if self._run(argv):
                self._warn("failed after the run")
        end_processes(self._background)

    def _spawn(self, argv: list[str]) -> subprocess.Popen[bytes] | None:
        with open(self._log, "ab") as log:
            try:
                return subprocess.Popen(
                    [_fill(word) for word in argv],
                    cwd=self._folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                log.write(f"{argv[0]}: {error.strerror}\n".encode())
                return None

    def _run(self, argv: list[str]) -> int:
        if (process := self._spawn(argv)) is None:
            return 127
        try:
            return process.wait(COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            end_processes([process])
            return 124

    def _last_line(self) -> str:
        with open(self._log, errors="replace") as log:
            return (log.read().strip().splitlines() or ["it printed nothing"])[-1][:600]

    def _warn(self, what: str) -> None:
        report(warning=f"On {host_name()}, {self._spec.name} {what}: {self._last_line()}")


def _fill(text: str) -> str:
    def value(token: re.Match[str]) -> str:
        return sys.executable if token[1] == "PYTHON" else os.environ[f"LEVERBOOK_{token[1]}"]

    return re.sub("@(HOST|JOB_ID|FIRST_NODE|NODES|PYTHON)@", value, text)


def _rank_processes(folder: str) -> Iterator[tuple[int, str]]:
    """Yield the id and rank of each process that this run started on this node."""
    for pid in sorted(int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
            pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
            env = {name: value for name, _, value in pairs}
            host = env.get("LEVERBOOK_HOST") or env.get("SLURMD_NODENAME") or host_name()
            is_here = host == host_name() or _shares_host_name(pid, env)
            if env.get("LEVERBOOK_RUN") == folder and is_here:
                yield pid, next((env[name] for name in _RANK_VARIABLES if name in env), "0")


def _shares_host_name(pid: int, env: dict[str, str]) -> bool:
    """A launcher of the user's may hand a process the variables of another node."""
    return "LEVERBOOK_HOST" not in env and os.path.samefile(
        f"/proc/{pid}/ns/uts", "/proc/self/ns/uts"
    )


def _pids(folder: str) -> list[int]:
    return [pid for pid, _ in _rank_processes(folder)]


def dump_stacks(folder: str) -> None:
    for pid, rank in _rank_processes(folder):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
            fields = dict(line.rstrip("\n").partition(":\t")[::2] for line in status)
            # The signal would kill a process that has no handler for it.
            if int(fields["SigCgt"], 16) >> (STACK_SIGNAL - 1) & 1:
                with open(os.path.join(folder, "stacks", f"rank-{rank}.txt"), "a") as file:
                    file.write(f"\nProcess {pid} ({fields['Name']}) on {host_name()}\n")
                os.kill(pid, STACK_SIGNAL)
                time.sleep(0.1)
    with contextlib.suppress(OSError):
        ask_for_dumps(folder, _pids(folder))


def _prepare_scratch(request: Request, scratch: str) -> None:
    os.makedirs(scratch, mode=0o700, exist_ok=True)
    overlay = request.container and request.container.overlay
    # Many ranks mounting one image from a parallel file system stall for minutes.
    if overlay and os.path.isfile(overlay):
        shutil.copyfile(overlay, os.path.join(scratch, "overlay.img"))


def _leave(*_: Any) -> None:
    raise SystemExit(1)


def kill_processes(folder: str) -> None:
    for pid in _pids(folder):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


_ORDERS: dict[str, Callable[[str], object]] = {
    "dump": dump_stacks,
    "counters": lambda folder: activity.counters(_pids(folder)),
    "positions": lambda folder: activity.positions(folder, _pids(folder)),
    "kill": kill_processes,
}


def main(request_path: str, leaves_processes: str = "") -> None:
    request = read_request(request_path)
    is_first = adopt_task_variables() == 0
    os.environ["LEVERBOOK_FIRST_NODE"] = os.environ["LEVERBOOK_NODES"].split(",")[0]
    folder, scratch, started = request.folder, request.scratch, []
    signal.signal(signal.SIGTERM, _leave)
    try:
        if scratch:
            _prepare_scratch(request, scratch)
        for spec in request.sidecars:
            if is_first or not spec.first_node_only:
                started.append(RunningSidecar(spec, folder))
                if not started[-1].start():
                    break
        report(ready=True, port=free_port() if is_first else None)
        # This also ends when whoever started it dies.
        while (order := sys.stdin.readline().strip()) in _ORDERS:
            report(**{order: _ORDERS[order](folder)})
    except OSError as error:
        report(failure="node_files", detail=str(error))
    finally:
        signal.signal(signal.SIGTERM, lambda *_: None)
        if not leaves_processes:
            kill_processes(folder)
        for sidecar in reversed(started):
            sidecar.stop()
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        report(done=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
