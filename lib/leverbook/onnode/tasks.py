"""Start one of our modules as a set of tasks: through srun, or as processes of this machine."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import IO, Any, Callable, Mapping, Sequence

CODE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
GRACE_SECONDS = 10
_MESSAGE = b"leverbook-message "


def module_command(module: str, *args: str, python: str = "", code: str = CODE) -> list[str]:
    return [python or sys.executable, "-I", code, module, *args]


class Tasks:
    def __init__(
        self,
        argv: Sequence[str],
        hosts: Sequence[str],
        per_node: int,
        srun_flags: Sequence[str] | None,
        log: IO[bytes],
        master: str = "",
        talks: bool = False,
        env: Mapping[str, str] = os.environ,
    ) -> None:
        """`argv` is from `module_command`. With `talks`, they read `tell` and we, `report`."""
        self.hosts = list(hosts)
        self.messages: list[dict[str, Any]] = []
        env = dict(env, LEVERBOOK_MASTER=master, LEVERBOOK_NODES=",".join(hosts))
        env.pop("LEVERBOOK_TASK", None)
        if srun_flags is None:
            starts = [(argv, dict(env, LEVERBOOK_TASK=str(task))) for task in range(per_node)]
        else:
            srun = ["srun", "--overlap", "--export=ALL", f"--job-name={argv[3]}"]
            srun += [f"--nodes={len(hosts)}", f"--nodelist={','.join(hosts)}"]
            srun += [f"--ntasks={len(hosts) * per_node}", f"--ntasks-per-node={per_node}"]
            starts = [([*srun, "--distribution=block", *srun_flags, *argv], env)]
        self._processes = [
            subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.PIPE if talks else subprocess.DEVNULL,
                stdout=subprocess.PIPE if talks else log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
            for command, variables in starts
        ]
        self._arrived: queue.Queue[dict[str, Any] | None] = queue.Queue()
        if talks:
            threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        stream: Any = self._processes[0].stdout
        with open(stream.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    self._arrived.put(json.loads(line.partition(_MESSAGE)[2]))
        self._arrived.put(None)

    def tell(self, order: str) -> None:
        stream: Any = self._processes[0].stdin
        with contextlib.suppress(OSError):
            stream.write(order.encode() + b"\n")

    def wait_for(
        self, word: str, seconds: float, gives_up: Callable[[], object] = lambda: False
    ) -> list[str]:
        """Collect `messages` until every node has sent `word`; return those that did not."""
        deadline = time.monotonic() + seconds
        while True:
            heard = {m["host"] for m in self.messages if word in m or "done" in m}
            silent = [host for host in self.hosts if host not in heard]
            if not silent or time.monotonic() > deadline or gives_up():
                return silent
            with contextlib.suppress(queue.Empty):
                if (message := self._arrived.get(timeout=0.5)) is None:
                    self._arrived.put(None)
                    return silent
                self.messages.append(message)

    def ask(self, order: str, seconds: float) -> list[Any]:
        """Give an order that may be given again, and return the nodes' answers."""
        self.tell(order)
        self.wait_for(order, seconds)
        answers = [message[order] for message in self.messages if order in message]
        self.messages[:] = [message for message in self.messages if order not in message]
        return answers

    def exit_code(self) -> int | None:
        """Return the first failure's code, 0 once all have succeeded, or None."""
        codes = [process.poll() for process in self._processes]
        for code in filter(None, codes):
            return 128 - code if code < 0 else code
        return None if None in codes else 0

    def end(self, patience_s: float = 0) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._processes[0].wait(patience_s)
        end_processes(self._processes)


def end_processes(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """End processes that lead their own groups: first by asking."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            if process.poll() is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, number)
        deadline = time.monotonic() + GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))


def adopt_task_variables() -> int:
    """In a task: set LEVERBOOK_HOST, and return the task's number."""
    is_local = "LEVERBOOK_TASK" in os.environ
    name = None if is_local else os.environ.get("SLURMD_NODENAME")
    os.environ["LEVERBOOK_HOST"] = name or socket.gethostname()
    return int(os.environ.pop("LEVERBOOK_TASK") if is_local else os.environ["SLURM_PROCID"])


def report(**fields: Any) -> None:
    """In a task: send a short message to its starter. Not a file, which NFS may show late."""
    line = _MESSAGE + json.dumps({"host": os.environ["LEVERBOOK_HOST"], **fields}).encode()
    with contextlib.suppress(OSError):
        os.write(1, line + b"\n")


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return listener.getsockname()[1]
