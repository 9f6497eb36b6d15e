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
from typing import IO, Any, Sequence

CODE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
GRACE_SECONDS = 10
_MESSAGE = b"leverbook-message "


class Tasks:
    def __init__(
        self,
        module: str,
        request_path: str,
        hosts: Sequence[str],
        per_node: int,
        srun_flags: Sequence[str] | None,
        log: IO[bytes],
        master: str = "",
        talks: bool = False,
    ) -> None:
        """With `talks`, the tasks read our `tell` and we read their `report`."""
        argv = [sys.executable, "-I", CODE, module, request_path]
        env = dict(os.environ, LEVERBOOK_MASTER=master, LEVERBOOK_NODES=",".join(hosts))
        env.pop("LEVERBOOK_TASK", None)
        if srun_flags is None:
            starts = [(argv, dict(env, LEVERBOOK_TASK=str(task))) for task in range(per_node)]
        else:
            srun = ["srun", "--overlap", "--export=ALL", f"--job-name={module}"]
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
        self.messages: queue.Queue[dict[str, Any] | None] = queue.Queue()
        if talks:
            threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        stream: Any = self._processes[0].stdout
        with open(stream.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                with contextlib.suppress(ValueError):
                    self.messages.put(json.loads(line.partition(_MESSAGE)[2]))
        self.messages.put(None)

    def tell(self, order: str) -> None:
        stream: Any = self._processes[0].stdin
        with contextlib.suppress(OSError):
            stream.write(order.encode() + b"\n")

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
    """In a task: send a short message to the holder. Not a file, which NFS may show late."""
    line = _MESSAGE + json.dumps({"host": os.environ["LEVERBOOK_HOST"], **fields}).encode()
    with contextlib.suppress(OSError):
        os.write(1, line + b"\n")


def node_scratch(request: dict[str, Any]) -> str | None:
    """Return this request's folder on the node's own disk, if the site has one."""
    root = request.get("local_scratch")
    return os.path.join(root, f"leverbook-{request['id']}") if root else None


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return listener.getsockname()[1]
