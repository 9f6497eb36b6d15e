"""Find and read whatever a failed job left: logs, dumps, stacks and memory snapshots."""

from __future__ import annotations

import codecs
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from leverbook.errors import InputError
from leverbook.files import PathLike, read_text
from leverbook.postmortem.flight_recorder import Dump, Process, is_dump, read_dump
from leverbook.postmortem.loading import damaged, is_pickle, load_plain
from leverbook.postmortem.memory import Memory
from leverbook.postmortem.snapshots import is_snapshot, read_snapshot
from leverbook.postmortem.stacks import MAX_STACK_FILE_BYTES, STACK_HEAD, Stack, read_stacks
from leverbook.runs import (
    MAX_RANKS,
    LogScan,
    Run,
    hosts_of_ranks,
    is_run,
    read_pieces,
    read_run,
    scan_logs,
)
from leverbook.text.gunzip import GZIP_ERRORS

MAX_FILES = 50_000
MAX_NAMED_FILES = 20
_HEAD_BYTES = 4096
_LOG_NAME = re.compile(r"(?i)\.(log|out|err|txt|[oe]\d+)\b|std(out|err)|^slurm|log|dmesg|^output")
_SOURCE_NAME = re.compile(r"\.(py|sh|md|ya?ml|ipynb|html|csv|toml|sbatch|slurm)$")
_PACKED_NAME = re.compile(r"(\.(gz|pickle|pkl|json|txt|dump|bin|log))+$")
_DUMP_KEY = re.compile(rb'"(entries|pg_config|pg_status|segments|device_traces|blocks)"')
_WANTED = "give a run folder, logs, flight-recorder dumps or memory snapshots"


@dataclass
class Evidence:
    """Everything that was found under a path."""

    path: Path
    run: Run | None = None
    logs: LogScan = field(default_factory=LogScan)
    dumps: dict[int, Dump] = field(default_factory=dict)
    stacks: dict[int, Stack] = field(default_factory=dict)
    processes: dict[int, Process] = field(default_factory=dict)
    # The snapshot that matters most, and the ranks of all that ran out of memory.
    memory: Memory | None = None
    out_of_memory_ranks: list[int] = field(default_factory=list)
    snapshot_count: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def hosts(self) -> dict[int, str]:
        """The node of each rank, where it is known."""
        journals = self.run.journals if self.run else []
        hosts = hosts_of_ranks(self.logs) | {j.rank: j.seen.get("host") for j in journals}
        hosts |= {rank: process.host for rank, process in self.processes.items()}
        return {rank: host for rank, host in hosts.items() if host}

    @property
    def stated_world_size(self) -> int:
        sizes = [process.world_size for process in self.processes.values()]
        return max(sizes, default=self.run.world_size if self.run else 0)

    @property
    def description(self) -> str:
        """What was read, in words."""
        counts = {
            "log": len(self.logs.tails),
            "flight-recorder dump": len(self.dumps),
            "Python stack": len(self.stacks),
            "memory snapshot": self.snapshot_count,
        }
        parts = [f"{n:,} {name}{'s' * (n > 1)}" for name, n in counts.items() if n]
        return ", ".join(parts) or "the run's own record"


def read_evidence(path: PathLike, progress: Callable[[str], object] = str) -> Evidence:
    """Read a run folder, a file or a folder of files. No pickle can run code.

    In a folder, a file that cannot be used is named in the warnings and skipped.
    """
    evidence = Evidence(path := Path(path).expanduser().absolute())
    if not (path.is_dir() or path.is_file()):
        raise InputError(f"{path}: is no file or folder; {_WANTED}.")
    evidence.run = read_run(path) if is_run(path) else None
    files = _files_of_run(evidence.run) if evidence.run else _files_under(path)
    sorter, skipped = _Sorter(evidence, is_alone=path.is_file()), []
    for index, file in enumerate(files):
        if index % 100 == 99:
            progress(f"Reading file {index + 1:,} of {len(files):,}.")
        try:
            sorter.take(file)
        except OSError as error:
            skipped.append(f"{file}: cannot be read ({error.strerror}).")
        except InputError as error:
            skipped.append(str(error))
    sorter.finish()
    if sum(log.stat().st_size for log in sorter.logs) > 2**27:
        progress("Searching the logs.")
    evidence.logs = scan_logs(sorter.logs)
    skipped.sort(key=lambda reason: "would run code" not in reason)
    if not (evidence.run or sorter.logs or evidence.dumps or evidence.stacks or evidence.memory):
        said = skipped[0] if path.is_file() else f"{path}: holds nothing to read; {_WANTED}."
        raise InputError(" ".join(dict.fromkeys([said, *skipped[:3]])))
    evidence.warnings += [f"Skipped {reason}" for reason in skipped[:MAX_NAMED_FILES]]
    if len(skipped) > MAX_NAMED_FILES:
        evidence.warnings.append(f"{len(skipped) - MAX_NAMED_FILES:,} more files were skipped.")
    evidence.warnings += evidence.logs.warnings
    return evidence


def read_memory(path: PathLike) -> Evidence:
    """Read only the memory snapshots of a run folder, or those directly in another folder."""
    evidence = Evidence(path := Path(path))
    sorter = _Sorter(evidence, is_alone=False)
    patterns = ("dumps/memory-*.pickle", "*mem*.p*kl*", "*snapshot*.p*kl*")
    for file in sorted({file for pattern in patterns for file in path.glob(pattern)}):
        try:
            sorter.take(file)
        except (InputError, OSError) as error:
            evidence.warnings.append(f"Skipped {error}")
    return evidence


def _files_of_run(run: Run) -> list[Path]:
    others = ("logs/launcher.log", "dumps/*", "stacks/*.txt")
    found = [file for pattern in others for file in sorted(run.folder.glob(pattern))]
    return [f for f in [*run.logs, *found] if f.suffix != ".part" and f.stat().st_size]


def _files_under(path: Path) -> list[Path]:
    files = [path] if path.is_file() else list(itertools.islice(_walk(path), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise InputError(f"{path}: holds over {MAX_FILES:,} files; give the folder of one job.")
    return sorted(files, key=lambda file: (file.parent, len(file.name), file.name))


def _walk(path: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(path):
        # Not an earlier post-mortem's results, which may lie beside what it read.
        is_result = {"result.json", "report.html"} <= set(names) and folder != str(path)
        inner[:] = [] if is_result else [name for name in inner if not name.startswith((".", "__"))]
        files = (Path(folder, name) for name in names if not (is_result or name.startswith(".")))
        yield from filter(Path.is_file, files)


def _rank_in_name(path: Path, is_marked: bool = False) -> int | None:
    """Return the number after `rank` in a file's name, or else the number that ends it."""
    stem = _PACKED_NAME.sub("", path.name)
    found = re.search(r"(?i)(?<!local_)rank[-_.]?([0-9]+)", stem)
    found = found or (None if is_marked else re.search(r"([0-9]+)$", stem))
    found = found or re.fullmatch(r"(?i)rank[-_.]?([0-9]+)", path.parent.name)
    return int(found[1]) if found and int(found[1]) < MAX_RANKS else None


class _Sorter:
    """Tells the kinds of file apart by their content, and files each under its rank."""

    def __init__(self, evidence: Evidence, is_alone: bool) -> None:
        self.evidence, self.is_alone = evidence, is_alone
        self.logs: list[Path] = []
        self._stack_files: list[tuple[Path, str]] = []
        self._twins: tuple[Path, Path] | None = None

    def take(self, path: Path) -> None:
        head = self._head(path)
        is_log_name = _LOG_NAME.search(path.name) and not _SOURCE_NAME.search(path.name)
        if not head:
            if is_log_name and not self.is_alone:
                return
            raise InputError(f"{path}: is empty; the process may have died while writing it.")
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = head.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")
        is_json = text.lstrip()[:1] in "{[" and _DUMP_KEY.search(text.encode())
        if path.name.startswith("process-rank-"):
            self._take_process(path)
        elif is_pickle(head) or is_json:
            self._take_data(path)
        elif STACK_HEAD.match(text) and path.stat().st_size < MAX_STACK_FILE_BYTES:
            self._stack_files.append((path, read_text(path, MAX_STACK_FILE_BYTES)))
        elif path.parent.name == "stacks" and self.evidence.run:
            return
        elif (is_log_name or self.is_alone) and _is_text(text) and ".json" not in path.suffixes:
            self.logs.append(path)
        else:
            raise InputError(f"{path}: is no log, dump or snapshot; {_WANTED}.")

    def _head(self, path: Path) -> bytes:
        head = b""
        try:
            for piece in read_pieces(path, _HEAD_BYTES):
                if len(head := head + piece) >= _HEAD_BYTES:
                    break
        except GZIP_ERRORS as error:
            if not head:
                raise damaged(path, error) from None
        return head[:_HEAD_BYTES]

    def _take_process(self, path: Path) -> None:
        try:
            process = msgspec.convert(load_plain(path), Process)
        except msgspec.ValidationError as error:
            raise damaged(path, error) from None
        if process.rank is not None:
            self.evidence.processes[process.rank] = process

    def _take_data(self, path: Path) -> None:
        value = load_plain(path)
        if is_dump(value):
            self._take_dump(read_dump(path, value))
        elif is_snapshot(value):
            self._take_snapshot(Memory(path, _rank_in_name(path, True), read_snapshot(path, value)))
        else:
            raise InputError(f"{path}: is no flight-recorder dump or memory snapshot; {_WANTED}.")

    def _take_dump(self, dump: Dump) -> None:
        rank = _rank_in_name(dump.path) if dump.process.rank is None else dump.process.rank
        if rank is None:
            raise InputError(f"{dump.path}: names no rank; end its name with one, as in dump_3.")
        if earlier := self.evidence.dumps.get(rank):
            if earlier.path.parent != dump.path.parent:
                self._twins = earlier.path, dump.path
            dump = max(earlier, dump, key=_recency)
        self.evidence.dumps[rank] = dump
        if dump.process.rank is not None:
            self.evidence.processes.setdefault(rank, dump.process)

    def _take_snapshot(self, memory: Memory) -> None:
        evidence = self.evidence
        evidence.snapshot_count += 1
        if memory.shortage and memory.rank is not None:
            evidence.out_of_memory_ranks = sorted({*evidence.out_of_memory_ranks, memory.rank})
        candidates = [evidence.memory or memory, memory]
        evidence.memory = max(candidates, key=lambda one: (bool(one.shortage), one.peak_bytes))

    def finish(self) -> None:
        evidence = self.evidence
        if self._twins:
            raise InputError(
                f"{evidence.path}: holds two dumps of one rank, {self._twins[0]} and "
                f"{self._twins[1]}; give the folder of one job."
            )
        jobs = {found[0] for log in self.logs if (found := re.match(r"slurm-\d+", log.name))}
        if len(jobs) > 1:
            raise InputError(
                f"{evidence.path}: holds the logs of {len(jobs)} jobs; give one job's."
            )
        ranks = {(process.pid, process.host): rank for rank, process in evidence.processes.items()}
        for path, text in self._stack_files:
            for stack in read_stacks(text):
                rank = ranks.get((stack.pid, stack.host))
                is_listed = _rank_in_name(path) in evidence.processes and evidence.run
                if rank is None and not (stack.is_helper or is_listed):
                    # A file can be named after its process instead.
                    rank = _rank_in_name(path, is_marked=_rank_in_name(path) == stack.pid)
                if rank is not None:
                    evidence.stacks.setdefault(rank, tuple(stack.frames))
        # After a stall, a rank that exits was told to, and its stack shows where it was stuck.
        failure = evidence.run and evidence.run.failure
        has_stalled = bool(failure and failure.cause == "stalled")
        for rank, dump in evidence.dumps.items():
            # An exception says more than the stack that a rank had just before or after it.
            if dump.stack and (dump.process.reason == "raised" or rank not in evidence.stacks):
                evidence.stacks[rank] = dump.stack
            elif dump.process.reason == "exited" and not has_stalled:
                evidence.stacks.pop(rank, None)
        if self._stack_files and not (evidence.stacks or evidence.run):
            raise InputError(
                f"{self._stack_files[0][0]}: names no rank; end its name with one, as in stack_3."
            )


def _is_text(text: str) -> bool:
    # A crash on a network file system can leave a run of zero bytes in a log.
    text = text.strip("\0")
    return len(re.findall("[\0-\6\x0e-\x1a]", text)) <= len(text) // 50


def _recency(dump: Dump) -> tuple[int, bool]:
    return max((call.time_ns for call in dump.calls), default=0), dump.process.rank is not None
