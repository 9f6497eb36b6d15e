"""Stream logs of any size, and keep the few lines that tell of a failure."""

from __future__ import annotations

import codecs
import io
import re
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from leverbook.errors import InputError
from leverbook.runs.error_logs import patterns
from leverbook.runs.finding import Frame
from leverbook.text.gunzip import GZIP_ERRORS, GZIP_MARK, inflate

PIECE_BYTES = 1 << 21
MAX_LINE_CHARS = 4000
MAX_TRACEBACK_LINES = 200
# The first few and the last of each kind are kept for each rank.
MAX_EVENTS_OF_A_KIND = 4
MAX_EVENTS = 200_000
VICTIM_KINDS = ("echo", "timeout", "absent")
# After a line of interest, this many are read one by one.
_NEARBY_LINES = 40
_UNREADABLE: tuple[type[Exception], ...] = (OSError, UnicodeError, InputError, *GZIP_ERRORS)
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = r"(?:\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d[\d.,:+Z-]*\]? )?"
_PREFIX = re.compile(
    rf"{_TIME}"
    r"(?: *(?P<task>\d{1,6}):(?: |$)|\[\d+,(?P<mpi>\d{1,6})\]<std\w+>: ?"
    r"|(?P<host>[a-z][\w.-]*\d): )?"
    # Ray's workers; then whatever a progress bar or a log collector put before the rank.
    r"(?P<actor>\(\w+ pid=\d+[^)]{0,40}\) )?(?:.{0,300}?(?=\[(?:default|rank)\d{1,6}\]:))?"
    r"(?:\[default(?P<local>\d{1,3})\]:)?(?:\[rank(?P<rank>\d{1,6})\]: ?)*"
)
_GROUP = re.compile(r"\[(?:PG (?P<group>[^\]]*?) ?)?Rank (?P<rank>\d{1,6})\]")
_NCCL_HOST = re.compile(r"([\w.-]+):\d+:\d+ \[\d+\]|slurmstepd-([\w.-]+):")
_FRAME = re.compile(r'^\s+File "(.*)", line (\d{1,9}),? in (.*)')
_BOXED_FRAME = re.compile(r"│ (\S+\.py):(\d{1,9}) in (\S+)")
_WATCHDOG_FRAME = re.compile(r"#\d+ (?P<function>\S+) from (?P<file>.*):(?P<line>\d{1,9})$")
_EXCEPTION = re.compile(r"(?:[A-Za-z_]\w*\.)*(?P<name>_?[A-Z]\w*[a-z]\w*)(?::(?: |$)|$)")
_SURELY_EXCEPTION = ("Error", "Exception", "Interrupt")
_SUMMARY = re.compile(r"\s+(host|rank|exitcode) +: (\S{1,80})(?: \(pid: (\d+))?")
_FILE_RANK = re.compile(r"(?:rank|task|worker|proc)[-_.]?(\d{1,6})(?!\d)", re.I)
_SUBMITIT_TASK = re.compile(r"\d[\d_]*_(\d{1,6})_log\.(out|err)")
_LAUNCHER_KINDS = ("torchrun", "closing", "spawned_error", "spawned_exit")


@dataclass
class Event:
    kind: str
    log: Path
    line: int
    text: str
    fields: dict[str, str] = field(default_factory=dict)
    rank: int | None = None
    host: str | None = None
    # The label of `srun --label`, or the number in the file's name: a rank, unless a launcher's.
    task: int | None = None
    frames: list[Frame] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


@dataclass
class LogScan:
    """What a job's logs hold."""

    events: list[Event] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    # For each log, the line on which it last told of training, and its last lines.
    last_progress: dict[Path, int] = field(default_factory=dict)
    tails: dict[Path, str] = field(default_factory=dict)
    tasks_are_ranks: bool = True
    warnings: list[str] = field(default_factory=list)

    @property
    def victims(self) -> set[int]:
        """The ranks that timed out or lost a peer."""
        return {e.rank for e in self.events if e.kind in VICTIM_KINDS and e.rank is not None}


def scan_logs(paths: Sequence[Path]) -> LogScan:
    """Read logs, interleaved or one for each rank. One that cannot be read gives a warning."""
    scan = LogScan()
    for path in paths:
        reader = _Reader(path, scan)
        try:
            for block in _blocks(path):
                reader.feed(block)
        except _UNREADABLE as error:
            reason = getattr(error, "strerror", None) or error
            scan.warnings.append(f"{path}: could be read only to line {reader.line} ({reason}).")
        reader.close()
    if any(scan.counts[kind] for kind in _LAUNCHER_KINDS):
        scan.tasks_are_ranks = False
    for event in scan.events:
        if event.rank is None and scan.tasks_are_ranks:
            event.rank = event.task
    return scan


def _blocks(path: Path) -> Iterator[str]:
    """Yield whole lines, many at a time."""
    decoder, rest = None, ""
    for piece in read_pieces(path):
        if decoder is None and piece:
            is_wide = piece.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            codec = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")
            decoder = io.IncrementalNewlineDecoder(codec("replace"), translate=True)
        whole, end, rest = (rest + (decoder.decode(piece) if decoder else "")).rpartition("\n")
        rest = rest[-MAX_LINE_CHARS:]
        yield whole + end
    yield rest + "\n" if rest else ""


def read_pieces(path: Path, piece_bytes: int = PIECE_BYTES) -> Iterator[bytes]:
    """Yield a file's bytes, unpacked if it is gzip."""
    with path.open("rb") as file:
        pieces = iter(lambda: file.read(piece_bytes), b"")
        yield from inflate(pieces, path) if file.peek(2).startswith(GZIP_MARK) else pieces


@dataclass
class _Traceback:
    is_harmless: bool = False
    # A handler's exception is no more the rank's own than the one that it handled.
    follows_echo: bool = False
    rank: int | None = None
    frames: list[Frame] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


class _Reader:
    def __init__(self, path: Path, scan: LogScan) -> None:
        self.path, self.scan, self.line = path, scan, 0
        named = _FILE_RANK.search(path.name) or _FILE_RANK.fullmatch(path.parent.name)
        named = named or _SUBMITIT_TASK.fullmatch(path.name)
        self._file_task = int(named[1]) if named else None
        self._nearby = 0
        self._tail = ""
        self._kept: dict[object, list[Event]] = {}
        self._summary: dict[object, dict[str, str]] = {}
        # By the prefix of their lines, which tells interleaved writers apart.
        self._open: dict[object, _Traceback] = {}
        self._dying: dict[object, Event] = {}
        self._last: dict[object, Event] = {}
        self._timed_out: dict[object, Event] = {}
        # The rank whose traceback torchrun's table is quoting.
        self._quoted: dict[object, int | None] = {}

    def feed(self, block: str) -> None:
        self._note_progress(block)
        self._tail = (self._tail + block[-MAX_LINE_CHARS:])[-MAX_LINE_CHARS:]
        at = 0
        for start in [*_lines_of_interest(block), len(block)]:
            while self._nearby and at < start:
                self._nearby -= 1
                at = self._read_line(block, at)
            self.line += block.count("\n", at, start)
            at = start if start == len(block) else self._read_line(block, start)

    def close(self) -> None:
        self.scan.tails[self.path] = _COLOUR.sub("", self._tail)
        kept = (event for events in self._kept.values() for event in events)
        self.scan.events += sorted(kept, key=lambda event: event.line)

    def _note_progress(self, block: str) -> None:
        last = -1
        for word in patterns.PROGRESS_WORDS:
            end = len(block)
            for _ in range(500):
                if (found := block.rfind(word, last + 1, end)) < 0:
                    break
                end = block.rfind("\n", 0, found) + 1
                line = block[end : end + 500].partition("\n")[0]
                body = _PREFIX.sub("", line, count=1)
                is_code = body.startswith("    ") or (_EXCEPTION.match(body) and "Error" in body)
                if not is_code and patterns.PROGRESS.search(body):
                    last = end
                    break
        if last >= 0:
            self.scan.last_progress[self.path] = self.line + block.count("\n", 0, last) + 1

    def _read_line(self, block: str, start: int) -> int:
        end = block.index("\n", start)
        self.line += 1
        line = _COLOUR.sub("", block[start : min(end, start + MAX_LINE_CHARS)]).rstrip()
        prefix = _PREFIX.match(line)
        assert prefix
        body, rank = line[prefix.end() :], prefix["rank"] or prefix["mpi"]
        task = int(prefix["task"]) if prefix["task"] else self._file_task
        event = Event("", self.path, self.line, body, {}, int(rank) if rank else None, None, task)
        event.host = prefix["host"]
        if prefix["local"] or prefix["actor"] or (rank and task is not None and int(rank) != task):
            self.scan.tasks_are_ranks = False
        self._classify(event, (task, prefix["host"], prefix["local"], prefix["actor"]))
        return end + 1

    def _classify(self, event: Event, stream: object) -> None:
        if event.text.startswith("  traceback : Traceback") and stream in self._last:
            self._quoted[stream] = self._last[stream].rank
        if stream in self._quoted and event.rank is None:
            if event.text.startswith("  ") or not event.text:
                event.text, event.rank = event.text[2:], self._quoted[stream]
            else:
                del self._quoted[stream]
        body, writer = event.text, (stream, event.rank)
        if (
            self._follow_watchdog(event, stream)
            or self._follow_stack(event, writer)
            or self._follow_summary(event, stream)
        ):
            self._nearby = _NEARBY_LINES
            return
        for kind, pattern in patterns.PATTERNS:
            if found := pattern.search(body):
                event.kind = kind
                event.fields = {name: text for name, text in found.groupdict().items() if text}
                break
        if not self._end_traceback(event, writer) and not event.kind:
            return
        if event.kind == "abort" and patterns.ECHO.search(body):
            event.kind = "echo"
        if event.kind == "spawned_error":
            self._open[writer] = _Traceback(rank=int(event.fields["rank"]))
        if event.kind == "fatal_signal":
            self._dying[writer] = event
        if event.kind in ("spawned_error", "fatal_signal"):
            self._nearby = _NEARBY_LINES
        self._place(event, stream)
        self._keep(event)
        self._last[stream] = self._last[writer] = event

    def _follow_watchdog(self, event: Event, stream: object) -> bool:
        """Take a line of the stack that the watchdog prints for the call that timed out."""
        if "Stack trace of the failed collective" in event.text:
            last = self._last.get((stream, event.rank))
            self._timed_out.pop(stream, None)
            if last and last.kind in ("timeout", "status") and not last.frames:
                self._timed_out[stream] = last
            return True
        if (call := self._timed_out.get(stream)) and (found := _WATCHDOG_FRAME.match(event.text)):
            call.frames.append(Frame(found["file"], int(found["line"]), found["function"]))
            del call.frames[MAX_TRACEBACK_LINES:]
            return True
        return False

    def _follow_stack(self, event: Event, writer: object) -> bool:
        """Take a line that belongs to a traceback, or to the stack of a fatal signal."""
        body, frame = event.text, _FRAME.match(event.text) or _BOXED_FRAME.match(event.text)
        if dying := self._dying.get(writer):
            if body.startswith(("Thread 0x", "Current thread", "Stack (most")):
                # The main thread comes last, and a signal often hits a thread of C++.
                if "current" in dying.fields:
                    del self._dying[writer]
                else:
                    dying.frames = []
                    dying.fields |= {"current": "yes"} if body.startswith("Current") else {}
            elif frame and len(dying.frames) < MAX_TRACEBACK_LINES:
                dying.frames.append(Frame(frame[1], int(frame[2]), frame[3]))
            elif body:
                del self._dying[writer]
                return self._follow_stack(event, writer)
            dying.lines = [*(dying.lines or [dying.text]), body][:MAX_TRACEBACK_LINES]
            return True
        if patterns.HARMLESS.search(body):
            self._open[writer] = _Traceback(is_harmless=True)
            return True
        if body.startswith(("During handling of the above", "The above exception was the")):
            last = self._last.get(writer)
            is_echo = last is not None and last.kind in ("echo", "timeout", "network")
            self._open[writer] = _Traceback(last is not None and last.kind == "harmless", is_echo)
            return True
        if "Traceback (most recent call last)" in body:
            begun = self._open.get(writer)
            self._open[writer] = begun = begun if begun and not begun.lines else _Traceback()
            begun.lines.append(body[body.index("Traceback (most") :])
            return True
        if frame:
            self._open.setdefault(writer, _Traceback()).frames.insert(
                0, Frame(frame[1], int(frame[2]), frame[3])
            )
        traceback = self._open.get(writer)
        if traceback and (frame or (body.startswith(("    ", "│", "╰")) and traceback.lines)):
            traceback.lines.append(body)
            del traceback.lines[1:-MAX_TRACEBACK_LINES], traceback.frames[MAX_TRACEBACK_LINES:]
            return True
        return False

    def _end_traceback(self, event: Event, writer: object) -> bool:
        """Take the line that names an exception."""
        traceback, named = self._open.get(writer), _EXCEPTION.match(event.text)
        if not named or not (traceback or self._nearby):
            return False
        is_sure = named["name"].endswith(_SURELY_EXCEPTION) and not event.text.startswith("nccl")
        if not is_sure and not (traceback and traceback.frames and named["name"] != "Epoch"):
            return False
        traceback = self._open.pop(writer, _Traceback())
        event.frames, event.lines = traceback.frames, [*traceback.lines, event.text]
        event.rank = traceback.rank if event.rank is None else event.rank
        if traceback.is_harmless:
            event.kind = "harmless"
        elif patterns.LAUNCHER.search(event.text):
            event.kind, event.frames = event.kind or "launcher", []
        elif event.kind == "echo" and not _is_in_collective(event):
            # A download or a database can lose its connection too.
            event.kind = "exception"
        elif not event.kind:
            is_echo = traceback.follows_echo or patterns.ECHO.search(event.text)
            event.kind = "echo" if is_echo else "exception"
        self._nearby = _NEARBY_LINES
        return True

    def _follow_summary(self, event: Event, stream: object) -> bool:
        """Take a line of torchrun's table of failures."""
        if not (found := _SUMMARY.match(event.text)):
            return False
        summary = self._summary.setdefault(stream, {})
        summary[found[1]] = found[2]
        if found[1] == "exitcode":
            rank, code = summary.pop("rank", ""), found[2]
            if re.fullmatch(r"[0-9]{1,6} -?[0-9]{1,3}", f"{rank} {code}"):
                event.kind, event.rank, event.host = "exit", int(rank), summary.get("host")
                event.fields = {"code": code, "pid": found[3] or ""}
                event.text = f"torchrun: rank {rank} ended with exit code {code}"
                self._keep(event)
                self._last[stream] = event
        return True

    def _place(self, event: Event, stream: object) -> None:
        """Find the rank and host of a line that has no prefix."""
        if group := _GROUP.search(event.text):
            event.fields |= {"group": group["group"] or "", "group_rank": group["rank"]}
            # In a subgroup, this rank counts within the group.
            if event.rank is None and is_default_group(group["group"] or "0"):
                event.rank = int(group["rank"])
        if host := _NCCL_HOST.match(event.text):
            event.host = host[1] or host[2]
        event.host = event.fields.get("host", event.host)
        if event.kind in ("spawned_exit", "mpi_exit"):
            self.scan.counts[event.kind] += 1
            name, code = event.fields.get("signal", ""), event.fields.get("code")
            number = event.fields.get("number") or int(getattr(signal, name, signal.SIGKILL))
            event.kind, event.rank = "exit", int(event.fields["rank"])
            event.fields["code"] = (code or f"-{number}")[:4]
        # NCCL gives its reason on the lines after the one that names the rank.
        last = self._last.get(stream)
        is_reason = event.kind in ("echo", "network", "gpu_out_of_memory") and not event.lines
        is_reason = is_reason and event.rank is None and not host
        if is_reason and last and last.kind == "echo" and event.line - last.line <= 3:
            event.rank = last.rank

    def _keep(self, event: Event) -> None:
        self.scan.counts[event.kind] += 1
        is_table = event.kind in ("task_exit", "closing", "node_failure")
        detail = event.text if is_table else event.kind == "world_size" and event.fields["size"]
        key = (event.kind, event.rank, event.task, event.host, detail)
        if key in self._kept or len(self._kept) + len(self.scan.events) < MAX_EVENTS:
            kept = self._kept.setdefault(key, [])
            kept[MAX_EVENTS_OF_A_KIND - 1 :] = [event]


def is_default_group(label: str) -> bool:
    """Whether a label such as `ID 0 PG GUID 0(default_pg)` names the group of all ranks."""
    return "default_pg" in label or label == "0" or bool(re.search(r"GUID 0\b", label))


def _is_in_collective(event: Event) -> bool:
    inside = any(
        "torch/" in frame.file or "multiprocessing" in frame.file for frame in event.frames[:3]
    )
    return inside or event.text.startswith(("RuntimeError", "torch.")) or not event.frames


def _lines_of_interest(block: str) -> list[int]:
    """Return where the lines with a keyword start. `find` is far faster than any pattern."""
    starts = set()
    for word in patterns.KEYWORDS:
        at = block.find(word)
        while at >= 0:
            starts.add(block.rfind("\n", 0, at) + 1)
            at = block.find(word, block.index("\n", at))
    return sorted(starts)
