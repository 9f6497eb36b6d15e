"""Leave what a post-mortem needs in the run's `dumps/` folder, however a rank ends.

A rank saves PyTorch's flight recorder and its own stack when it is asked to, when it is
terminated and when it exits. Nothing here may harm the job, so a dump that fails is left out.
"""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import os
import pickle
import select
import signal
import sys
import threading
import time
import traceback
import types
from typing import Any, Callable, Iterable, Iterator

from .records import STACK_SIGNAL, host_name, read_json, write_json

DUMPS = "dumps"
DUMP_SIGNAL = STACK_SIGNAL - 1
MEMORY_ENTRIES = 100_000
BUFFER_ENTRIES = 2000
# Every healthy rank exits too, so that dump is kept short.
EXIT_ENTRIES = 200
# A dump asks the GPU's driver, which may never answer.
TERMINATION_SECONDS = 8


def _switch_on(torch: Any, run_folder: str) -> None:
    """Set what PyTorch reads when it makes a process group. The user's own settings stand."""
    env = os.environ
    is_new = tuple(int(part) for part in str(torch.__version__).split(".")[:2]) >= (2, 8)
    prefix = os.path.join(run_folder, DUMPS, "watchdog-rank-")
    for names, value in (
        (("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"), str(BUFFER_ENTRIES)),
        (("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"), prefix),
        (("TORCH_NCCL_DUMP_ON_TIMEOUT",), "1"),
    ):
        if not any(name in env for name in names):
            # Releases that know the newer name warn about the older one.
            env[names[0] if is_new else names[-1]] = value


def install(torch: Any, run_folder: str, plan: dict[str, Any]) -> None:
    """Prepare a process that has just imported torch."""
    with contextlib.suppress(Exception):
        os.makedirs(os.path.join(run_folder, DUMPS), exist_ok=True)
        _switch_on(torch, run_folder)
        if torch.distributed.is_available():
            _after_init(torch, lambda: FlightRecorder(torch, run_folder).start())
    if plan.get("memory_history"):
        with contextlib.suppress(Exception):
            # Not now: that would start CUDA in a process that may fork, or never use it.
            torch.cuda._lazy_call(MemoryHistory(torch, run_folder).start)


def ask_for_dumps(run_folder: str, pids: Iterable[int]) -> None:
    """From outside: have the ranks among these processes dump, and give them time to."""
    asked = set()
    for pid in pids:
        with contextlib.suppress(OSError, KeyError), open(f"/proc/{pid}/status") as status:
            fields = dict(line.rstrip("\n").partition(":\t")[::2] for line in status)
            # The signal would kill a process that has no handler for it.
            if int(fields["SigCgt"], 16) >> (DUMP_SIGNAL - 1) & 1:
                os.kill(pid, DUMP_SIGNAL)
                asked.add(pid)
    folder, awaited = os.path.join(run_folder, DUMPS), {}
    for name in os.listdir(folder) if asked else []:
        with contextlib.suppress(OSError, ValueError):
            if name.startswith("process-rank-") and name.endswith(".json"):
                process = read_json(os.path.join(folder, name))
                if process["pid"] in asked and process["host"] == host_name():
                    awaited[f"collectives-rank-{process['rank']}.pickle"] = process["pid"]
    deadline = time.monotonic() + TERMINATION_SECONDS
    while awaited and time.monotonic() < deadline:
        time.sleep(0.1)
        done = set(os.listdir(folder))
        awaited = {n: p for n, p in awaited.items() if n not in done and _is_running(p)}


def _is_running(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(") ")[2][:1] not in "ZXT"
    return False


def _after_init(torch: Any, action: Callable[[], None]) -> None:
    """Call `action` once in each process, when its default process group first exists."""
    c10d, done = torch.distributed.distributed_c10d, set()
    original = c10d._update_default_pg

    @functools.wraps(original)
    def update(group: Any) -> None:
        original(group)
        if group is not None and os.getpid() not in done:
            done.add(os.getpid())
            with contextlib.suppress(Exception):
                action()

    c10d._update_default_pg = update


def _save(path: str, value: Any) -> None:
    scratch = f"{path}.{os.getpid()}.part"
    with open(scratch, "wb") as file:
        pickle.dump(value, file, protocol=4)
    os.replace(scratch, path)


class FlightRecorder:
    def __init__(self, torch: Any, run_folder: str) -> None:
        self.torch, self.folder = torch, os.path.join(run_folder, DUMPS)
        self.rank, self.pid = torch.distributed.get_rank(), os.getpid()
        self.process = {
            "format": 1,
            "rank": self.rank,
            "world_size": torch.distributed.get_world_size(),
            "host": host_name(),
            "pid": self.pid,
        }
        if "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" in os.environ:
            self.process["slurm_step"] = "{SLURM_JOB_ID}.{SLURM_STEP_ID}".format(**os.environ)
        self._lock = threading.Lock()
        self._has_ended = False

    def start(self) -> None:
        write_json(os.path.join(self.folder, f"process-rank-{self.rank}.json"), self.process)
        atexit.register(self._at_exit)
        if workers := sys.modules.get("multiprocessing.util"):
            # A forked worker skips atexit.
            workers.Finalize(None, self._at_exit, exitpriority=0)
        pipes = {_pipe_for(DUMP_SIGNAL): DUMP_SIGNAL}
        if _ends_on_sigterm():
            pipes[_pipe_for(signal.SIGTERM)] = signal.SIGTERM
            _keep_sigterm_from_children()
        threading.Thread(target=self._listen, args=(pipes,), name="leverbook", daemon=True).start()

    def _listen(self, pipes: dict[int, int]) -> None:
        poll = select.poll()
        for pipe in pipes:
            poll.register(pipe, select.POLLIN)
        while True:
            for pipe, _ in poll.poll():
                if pipes[pipe] == signal.SIGTERM:
                    self._terminate()
                time.sleep(0.05)
                if not os.read(pipe, 1 << 16):
                    return
                self.dump("asked")

    def _terminate(self) -> None:
        try:
            faulthandler.dump_traceback_later(TERMINATION_SECONDS, exit=True, file=2)
            self.dump("terminated")
        finally:
            faulthandler.unregister(signal.SIGTERM)
            os.kill(self.pid, signal.SIGTERM)

    def _at_exit(self) -> None:
        if os.getpid() == self.pid:
            self.dump("raised" if hasattr(sys, "last_traceback") else "exited")
            # The listener cannot run while Python shuts down.
            if _ends_on_sigterm():
                faulthandler.unregister(signal.SIGTERM)

    def dump(self, reason: str) -> None:
        with self._lock, contextlib.suppress(Exception):
            if self._has_ended:
                return
            self._has_ended = reason != "asked"
            about = dict(self.process, reason=reason, time_ns=time.time_ns(), stack=_stack(reason))
            dump: dict[str, Any] = dict(self._read(), leverbook=about)
            if reason == "exited":
                dump["entries"] = dump["entries"][-EXIT_ENTRIES:]
            _save(os.path.join(self.folder, f"collectives-rank-{self.rank}.pickle"), dump)

    def _read(self) -> dict[str, Any]:
        """Join the recorders of NCCL and of the other back ends, which PyTorch keeps apart."""
        merged: dict[str, Any] = {"entries": [], "pg_config": {}, "pg_status": {}}
        for offset, name in ((0, "_dump_nccl_trace"), (1 << 20, "_dump_fr_trace")):
            if read := getattr(self.torch._C._distributed_c10d, name, None):
                with _without_inductor(self.torch):
                    part = pickle.loads(read())
                merged["version"] = part.get("version")
                for entry in part.get("entries", []):
                    merged["entries"].append(dict(entry, pg_id=entry.get("pg_id", 0) + offset))
                merged["pg_config"].update(part.get("pg_config", {}))
                for key, status in part.get("pg_status", {}).items():
                    merged["pg_status"][str(int(key) + offset)] = status
        merged["entries"].sort(key=lambda entry: entry["time_created_ns"])
        # gloo does not record who is in a group.
        world = self.torch.distributed.distributed_c10d._world
        # Not every key of pg_group_ranks: one stands for the groups that this rank is not in.
        for group, name in list(world.pg_names.items()):
            ranks = world.pg_group_ranks.get(group, [])
            config = {"desc": getattr(group, "group_desc", ""), "ranks": str(list(ranks))}
            merged["pg_config"][name] = config
        return merged


@contextlib.contextmanager
def _without_inductor(torch: Any) -> Iterator[None]:
    """Naming the frames looks at `torch._inductor`, whose first import takes many seconds."""
    blank = types.SimpleNamespace()
    vars(torch).setdefault("_inductor", blank)
    try:
        yield
    finally:
        if vars(torch).get("_inductor") is blank:
            del torch._inductor


def _stack(reason: str) -> list[dict[str, Any]]:
    """Return the main thread's frames, innermost first, as the flight recorder writes them."""
    if reason == "exited":
        return []
    if reason == "raised":
        frames = list(traceback.walk_tb(sys.last_traceback))[::-1]
    else:
        innermost = sys._current_frames()[threading.main_thread().ident or 0]
        frames = list(traceback.walk_stack(innermost))
    return [
        {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
        for frame, line in frames
    ]


def _pipe_for(number: int) -> int:
    """Return a pipe that fills when a signal arrives.

    A Python handler does not run while the main thread is blocked in a collective, and the one
    wake-up descriptor belongs to asyncio. faulthandler writes from the C handler itself.
    """
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    faulthandler.register(number, writable, all_threads=True)
    return readable


def _ends_on_sigterm() -> bool:
    return signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def _keep_sigterm_from_children() -> None:
    """A forked child shares the pipe, so its SIGTERM would end the rank and not the child."""
    masks = threading.local()

    def block() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def reset() -> None:
        handler = signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
        faulthandler.unregister(DUMP_SIGNAL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


class MemoryHistory:
    def __init__(self, torch: Any, run_folder: str) -> None:
        self.torch, self.folder = torch, os.path.join(run_folder, DUMPS)
        self.pid = self.rank = 0
        self._has_run_out = False

    def start(self) -> None:
        with contextlib.suppress(Exception):
            self.pid, self.rank = os.getpid(), int(os.environ.get("RANK", 0))
            record = self.torch.cuda.memory._record_memory_history
            record(max_entries=MEMORY_ENTRIES, stacks="python")
            atexit.register(self._at_exit)
            self.torch._C._cuda_attach_out_of_memory_observer(self._ran_out)

    def _ran_out(self, *_: Any) -> None:
        # Now, because unwinding the exception frees what filled the GPU.
        self._has_run_out = True
        self._dump()

    def _at_exit(self) -> None:
        has_recovered = not hasattr(sys, "last_traceback")
        if os.getpid() == self.pid and (has_recovered or not self._has_run_out):
            self._dump()

    def _dump(self) -> None:
        with contextlib.suppress(Exception):
            if self.torch.distributed.is_available() and self.torch.distributed.is_initialized():
                self.rank = self.torch.distributed.get_rank()
            with _without_inductor(self.torch):
                snapshot = self.torch.cuda.memory._snapshot()
            _save(os.path.join(self.folder, f"memory-rank-{self.rank}.pickle"), snapshot)
