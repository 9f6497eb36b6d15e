"""Run one function over many files: in local processes, or on a Dask cluster."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from leverbook.errors import InputError
from leverbook.files import cache_folder
from leverbook.schema import convert

T = TypeVar("T")

# Below this much work, starting processes costs more than it saves.
_POOL_FROM_BYTES = 40 * 2**20
_BYTES_PER_FILE = 2**22
_GZIP_RATIO = 15
MAX_LOCAL_WORKERS = 16
DEFAULT_SLURM_WORKERS = 4
MAX_NO_WORKER_SECONDS = 120
MAX_QUEUED_SECONDS = 3600
_CONNECT_SECONDS = 30
_POLL_SECONDS = 0.05
_KILLED = object()


@dataclass(frozen=True)
class Executor:
    """`where` is `local`, `slurm` or a Dask scheduler's address.

    `slurm` holds arguments for dask-jobqueue's SLURMCluster.
    """

    where: str = "local"
    workers: int | None = None
    slurm: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.where not in ("local", "slurm") and "://" not in self.where:
            raise InputError(
                f"The executor '{self.where}' is unknown; use local, slurm, "
                "or a Dask scheduler's address such as tcp://HOST:8786."
            )
        if self.workers is not None and self.workers < 1:
            raise InputError(f"There cannot be {self.workers} workers; ask for 1 or more.")

    def map(
        self, function: Callable[[Path], T], paths: Sequence[Path], doing: str
    ) -> list[T | InputError]:
        """Return each file's result, or why it has none. A lost worker's files are tried again."""
        from tqdm import tqdm

        task = partial(_or_refusal, function)
        finished = (
            self._locally(task, paths) if self.where == "local" else self._on_dask(task, paths)
        )
        bar = tqdm(
            finished,
            doing,
            len(paths),
            leave=False,
            unit="file",
            delay=1,
            mininterval=1,
            disable=len(paths) < 2,
        )
        results = dict(iter(bar))
        return [results[path] for path in paths]

    def _locally(
        self, task: Callable[[Path], Any], paths: Sequence[Path]
    ) -> Iterator[tuple[Path, Any]]:
        workers = min(self.workers or min(_usable_cores(), MAX_LOCAL_WORKERS), len(paths))
        if workers < 2 or (self.workers is None and sum(map(_weight, paths)) < _POOL_FROM_BYTES):
            yield from ((path, task(path)) for path in paths)
            return
        waiting = dict.fromkeys(paths)
        while waiting:
            try:
                for path, result in _in_pool(task, list(waiting), workers):
                    del waiting[path]
                    yield path, result
            except BrokenExecutor:
                path = next(iter(waiting))
                del waiting[path]
                yield path, _alone(task, path)

    def _on_dask(
        self, task: Callable[[Path], Any], paths: Sequence[Path]
    ) -> Iterator[tuple[Path, Any]]:
        with self._dask_client(len(paths)) as client:
            suspects = []
            for path, result in self._gathered(client, task, paths):
                if result is _KILLED:
                    suspects.append(path)
                else:
                    yield path, result
            # Dask blames a worker's death on the files that were only queued there, too.
            for path in suspects:
                [(_, result)] = self._gathered(client, task, [path])
                yield path, _killed(path) if result is _KILLED else result

    def _gathered(
        self, client: Any, task: Callable[[Path], Any], paths: Sequence[Path]
    ) -> Iterator[tuple[Path, Any]]:
        """Yield results as they come. Dask itself would wait forever for a worker."""
        from distributed import KilledWorker

        waiting = {client.submit(task, path, pure=False): path for path in paths}
        limit_s = MAX_QUEUED_SECONDS if self.where == "slurm" else MAX_NO_WORKER_SECONDS
        checked_at = worker_seen_at = time.monotonic()
        while waiting:
            for future in [future for future in waiting if future.done()]:
                path = waiting.pop(future)
                try:
                    yield path, future.result(timeout=MAX_NO_WORKER_SECONDS)
                except (KilledWorker, TimeoutError):
                    yield path, _KILLED
                except CancelledError:
                    raise self._lost("its scheduler went away") from None
                # A result that is still held is computed again whenever its worker dies.
                future.release()
            time.sleep(_POLL_SECONDS)
            if (now := time.monotonic()) - checked_at < 1:
                continue
            checked_at = now
            if client.status == "running" and client.nthreads():
                worker_seen_at = now
            elif waiting and now - worker_seen_at > limit_s:
                raise self._lost(f"it had no worker for {limit_s:g} s")

    def _lost(self, cause: str) -> InputError:
        return InputError(
            f"The executor '{self.where}' did not finish: {cause}; start its workers again, or "
            "use the executor local."
        )

    @contextmanager
    def _dask_client(self, files: int) -> Iterator[Any]:
        try:
            from distributed import Client
        except ImportError:
            raise InputError(
                f"The executor '{self.where}' needs Dask; install Leverbook with its [dask] extra."
            ) from None
        with ExitStack() as stack:
            try:
                scheduler = self.where
                if scheduler == "slurm":
                    scheduler = stack.enter_context(self._slurm_cluster(files))
                client = stack.enter_context(Client(scheduler, timeout=_CONNECT_SECONDS))
            except InputError:
                raise
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                cause = " ".join(str(error.__cause__ or error).split())
                raise InputError(
                    f"The executor '{self.where}' did not start ({cause}); check its settings."
                ) from None
            yield client

    @contextmanager
    def _slurm_cluster(self, files: int) -> Iterator[Any]:
        from dask_jobqueue import SLURMCluster

        workers = min(self.workers or DEFAULT_SLURM_WORKERS, files)
        settings = {"cores": 1, "memory": "4GiB", "job_name": "leverbook", **self.slurm}
        for name in settings.keys() & {"cores", "processes", "job_cpu", "death_timeout"}:
            settings[name] = convert(settings[name], int, "the parameter slurm", name)
        settings.setdefault("log_directory", str(cache_folder("dask-logs")))
        settings["scheduler_options"] = {"dashboard_address": None, "dashboard": False} | dict(
            settings.get("scheduler_options", {})
        )
        # Throwaway certificates, since whoever reaches a scheduler can run code on its workers.
        settings.setdefault("security", True)
        settings.setdefault("shared_temp_directory", str(cache_folder("dask-logs")))
        cache_folder("dask-logs").mkdir(mode=0o700, parents=True, exist_ok=True)
        with SLURMCluster(n_workers=workers, **settings) as cluster:
            # Adapting replaces a job that is lost.
            cluster.adapt(minimum=workers, maximum=workers)
            yield cluster


def _or_refusal(function: Callable[[Path], T], path: Path) -> T | InputError:
    try:
        return function(path)
    except InputError as refusal:
        return refusal.with_traceback(None)


def _in_pool(
    task: Callable[[Path], Any], paths: list[Path], workers: int
) -> Iterator[tuple[Path, Any]]:
    # Unlike the standard pool, loky's neither forks a threaded kernel nor imports the caller again.
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    try:
        futures = {pool.submit(task, path): path for path in paths}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(kill_workers=True)


def _alone(task: Callable[[Path], Any], path: Path) -> Any:
    """Alone, a file that kills its worker shows itself, and has all the memory."""
    # Twice, since another file may have broken the pool before this one had its first try.
    for _ in range(2):
        with suppress(BrokenExecutor):
            return dict(_in_pool(task, [path], 1))[path]
    return _killed(path)


def _killed(path: Path) -> InputError:
    return InputError(f"{path}: each worker that read it died; give the workers more memory.")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _weight(path: Path) -> int:
    size = path.stat().st_size if path.is_file() else 0
    return _BYTES_PER_FILE + size * (_GZIP_RATIO if path.suffix == ".gz" else 1)
