"""Stream the events of a Kineto trace in bounded memory, mending damage where it is met.

A piece of the file is cut where an event seems to start and decoded whole. Only a piece that
fails is taken apart, and only an event that fails is mended.
"""

from __future__ import annotations

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from leverbook.errors import InputError
from leverbook.traces.raw.repair import EVENT_KEYS, repaired_versions
from leverbook.traces.raw.source import read_pieces

Event = TypeVar("Event")

# Large enough to hide the cost of each call of NumPy, and no larger, for the processor's cache.
PIECE_BYTES = 2**19
# The most that one event, or the text before or after the events, may take.
MAX_PART_BYTES = 64 * 2**20
# Larger damaged events are dropped unmended: the patterns that mend are not linear in time.
_MAX_MENDED_BYTES = 2**16
_BATCH_BYTES = 2**13
# A lost block of a file reads as NULs, and stands for one event in about this many bytes.
_USUAL_EVENT_BYTES = 300
# No trace's header names `traceEvents` this often inside its other values.
_MAX_NESTED_LISTS = 8
_HEADER_KEYS = ("deviceProperties", "distributedInfo", "baseTimeNanoseconds", "host_name")

_HEADER_KEY = re.compile(rb'"(?:schemaVersion|deviceProperties|distributedInfo)"')
_EVENT_LIST = re.compile(rb'"traceEvents"\s*:\s*\[')
_EVENT_START = re.compile(rb'\{\s*"(?:%b"\s*:|[^"{}]{1,40}"\s*:[^{}]{0,200}"ph"\s*:)' % EVENT_KEYS)
_SURELY_EVENT = re.compile(rb'\{(?=[^{}]*"ph"\s*:)(?=[^{}]*"ts"\s*:)')
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"')
_AT_BYTE = re.compile(r"\(byte (\d+)\)")
_FRAME, _FRAME_WITHIN = b'"python_function"', 80
_SEPARATORS = b" \t\r\n,"
_ARCHIVES = {b"PK\3\4": "zip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class NotATrace(InputError):
    """The file holds something else, as opposed to a trace that cannot be used."""


class _Unfinished(Exception):
    """The text ends inside an event."""


class Scan(Generic[Event]):
    """Iterates over lists of events, decoded as `event_type`.

    Afterwards `header` holds the trace's other keys, and `damage` counts faults by kind.
    Most of a trace with stacks is long runs of Python frames. A list that holds nothing else is
    decoded as `frame_type`, which can be leaner, but must refuse any other event.
    """

    def __init__(
        self,
        path: Path,
        event_type: type[Event],
        piece_bytes: int = PIECE_BYTES,
        frame_type: type | None = None,
    ) -> None:
        self.path = path
        self.header: dict[str, Any] = {}
        self.damage: Counter[str] = Counter()
        self._piece_bytes = piece_bytes
        self._decoder = msgspec.json.Decoder(list[event_type])  # type: ignore[valid-type]
        self._frame_decoder = msgspec.json.Decoder(list[frame_type]) if frame_type else None  # type: ignore[valid-type]
        self._tail: bytes | None = None

    def __iter__(self) -> Iterator[list[Event]]:
        pieces = read_pieces(self.path, self._piece_bytes, self.damage)
        try:
            head, text = self._find_events(pieces)
            while True:
                more = _more(pieces, text)
                if sound := self._decode_sound(text, more):
                    events, text = sound
                    yield events
                    continue
                text += more
                cut = _last_start(text) if more else len(text)
                events, rest = self._decode_piece(text[:cut], is_last=not more)
                text = rest + text[cut:]
                yield events
                if self._tail is None and more:
                    self._check_size(text, "an event")
                elif self._tail is None or not (text := self._read_tail(self._tail + text, pieces)):
                    break
            self._read_header(head)
        except RecursionError:
            raise InputError(
                f"{self.path}: its values are nested about a thousand levels deep or more, "
                "unlike any trace; record it again."
            ) from None

    def _decode_sound(self, held: bytes, more: bytes) -> tuple[list[Event], bytes] | None:
        """The usual case, with one copy of the text: return whole events, and what is left."""
        cut = _last_start(more)
        end = more.rfind(b"}", 0, cut) + 1
        if not end or more[end:cut].strip(_SEPARATORS):
            return None
        wrapped = b"".join((b"[", held, memoryview(more)[:end], b"]"))
        in_frames = _FRAME in wrapped[:_FRAME_WITHIN] and _FRAME in more[cut : cut + _FRAME_WITHIN]
        for decoder in filter(None, [self._frame_decoder if in_frames else None, self._decoder]):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                return decoder.decode(wrapped), more[cut:]
        return None

    def check_start(self) -> bytes:
        """Return the text before the first event; raise unless the file begins as a trace does."""
        return self._find_events(read_pieces(self.path, self._piece_bytes, self.damage))[0]

    def _find_events(self, pieces: Iterator[bytes]) -> tuple[bytes, bytes]:
        """Return the text before the list of events, and what has been read of the list."""
        text, searched, nested = b"", 0, 0
        while more := _more(pieces, text):
            text += more
            if not searched:
                if codecs.BOM_UTF8.startswith(text):
                    continue
                text = text.removeprefix(codecs.BOM_UTF8).lstrip()
                if text.startswith(b"["):
                    if not (first := text[1:].lstrip()[:1]):
                        continue
                    if first not in b"{]":
                        raise self._not_a_trace(text)
                    return b"", text[1:]
                if text and not text.startswith(b"{"):
                    raise self._not_a_trace(text)
            for found in _EVENT_LIST.finditer(text, max(0, searched - 256)):
                bare = _STRING.sub(b"", text[: found.start()])
                # A stray quote in the header spoils the count, so it cannot rule a match out.
                if bare.count(b"{") - bare.count(b"}") == 1 or b'"' in bare:
                    return text[: found.start()], text[found.end() :]
                if (nested := nested + (found.end() > searched)) > _MAX_NESTED_LISTS:
                    raise self._not_a_trace(text)
            searched = len(text)
            if searched > MAX_PART_BYTES:
                break
        if self.damage["gzip"]:
            raise InputError(
                f"{self.path}: its gzip data is damaged before any event; copy it again."
            )
        if not text.removeprefix(codecs.BOM_UTF8):
            raise InputError(f"{self.path}: is empty; record it again and let the export finish.")
        if _HEADER_KEY.search(text) and text.count(b"{") > text.count(b"}"):
            raise InputError(f"{self.path}: is cut off before its events; copy it again.")
        raise self._not_a_trace(text)

    def _not_a_trace(self, text: bytes) -> InputError:
        for magic, archive in _ARCHIVES.items():
            if text.startswith(magic):
                return NotATrace(f"{self.path}: is a {archive} archive; unpack it first.")
        if text[257:262] == b"ustar":
            return NotATrace(f"{self.path}: is a tar archive; unpack it first.")
        return NotATrace(
            f"{self.path}: has no 'traceEvents' list, so it is not a PyTorch profiler trace, nor "
            "is it from rocprofv3, Nsight Systems or JAX; give the file that the profiler wrote."
        )

    def _check_size(self, text: bytes, what: str) -> None:
        if len(text) > MAX_PART_BYTES:
            raise InputError(
                f"{self.path}: {what} takes over {MAX_PART_BYTES >> 20} MiB, unlike in any trace; "
                "record it again."
            )

    def _decode(self, text: bytes) -> list[Event] | None:
        """Decode whole events, noting the end of the list if it is there. None: damaged."""
        wrapped = b"[%b]" % text.strip(_SEPARATORS)
        try:
            return self._decoder.decode(wrapped)
        except UnicodeDecodeError:
            return None
        except msgspec.DecodeError as error:
            message = str(error)
        at, list_ended = _AT_BYTE.search(message), "trailing characters" in message
        # An error at the bracket that we added also means that the text stops short.
        if "truncated" in message or (at and not list_ended and int(at[1]) >= len(wrapped) - 1):
            raise _Unfinished
        if not (at and list_ended):
            return None
        end = wrapped.rindex(b"]", 0, int(at[1]) - 1) + 1
        tail = wrapped[end:-1] + text[len(text.rstrip(_SEPARATORS)) :]
        # A stray bracket among the events is not the end of the list.
        if not re.match(rb'\s*(?:$|\}|,\s*(?:"|$))', tail):
            return None
        self._tail = tail
        return self._decoder.decode(wrapped[:end])

    def _decode_piece(self, text: bytes, is_last: bool) -> tuple[list[Event], bytes]:
        """Return the events in `text`, and its end if that is part of an event."""
        with suppress(_Unfinished):
            if (whole := self._decode(text)) is not None:
                return whole, b""
        events: list[Event] = []
        start = singly_until = 0
        while start < len(text) and self._tail is None:
            singly = start < singly_until
            end = _next_start(text, start + (1 if singly else _BATCH_BYTES))
            try:
                found, reached = self._decode_onwards(text, start, end)
            except _Unfinished:
                if singly:
                    return (
                        (events + self._mend(text[start:], True), b"")
                        if is_last
                        else (events, text[start:])
                    )
                found = None
            if found is None and not singly:
                singly_until = end
                continue
            if found is None:
                found, reached = self._mend(text[start:end], is_last and end == len(text)), end
            events += found
            start = reached
        if self._tail is not None:
            self._tail += text[start:]
        return events, b""

    def _decode_onwards(self, text: bytes, start: int, end: int) -> tuple[list[Event] | None, int]:
        """Decode up to `end`, or further if what looked like an event's start there is not one."""
        while True:
            try:
                return self._decode(text[start:end]), end
            except _Unfinished:
                if end == len(text):
                    raise
                if _SURELY_EVENT.match(text, end):
                    return None, end
                end = _next_start(text, end + 1 + (end - start) // 64)

    def _mend(self, event: bytes, ends_file: bool) -> list[Event]:
        self.damage["unreadable"] += event.count(b"\0") // _USUAL_EVENT_BYTES * (not ends_file)
        if len(event) <= _MAX_MENDED_BYTES:
            for mended, faults in repaired_versions(event):
                with suppress(_Unfinished):
                    if (found := self._decode(mended)) is not None:
                        self.damage.update(set(faults))
                        return found
        # A whole event may be followed by rubbish.
        with suppress(ValueError, _Unfinished):
            bare = event.decode("latin-1").lstrip(_SEPARATORS.decode())
            length = json.JSONDecoder().raw_decode(bare)[1]
            if found := self._decode(bare[:length].encode("latin-1")):
                self.damage["unreadable"] += not ends_file
                return found
        self.damage["unreadable"] += not ends_file
        return []

    def _read_tail(self, tail: bytes, pieces: Iterator[bytes]) -> bytes:
        """Keep what follows the events. If events go on, a stray bracket misled us: return them."""
        while not (event := _SURELY_EVENT.search(tail)) and (more := _more(pieces, tail)):
            tail += more
            self._check_size(tail, "the text after the events")
        if event and not _EVENT_LIST.search(tail, 0, event.start()):
            self._tail = None
            self.damage["unreadable"] += 1
            return tail[event.start() :]
        self._tail = tail
        self.damage["second_trace"] += bool(event)
        return b""

    def _read_header(self, head: bytes) -> None:
        tail = self._tail or b""
        if self._tail is None:
            self.damage["truncated"] += 1
        text = (head + b'"traceEvents": null' + tail if head else b"{}").decode(errors="replace")
        try:
            self.header = json.loads(text, strict=False)
        except ValueError:
            # Each key that we need is worth a try of its own.
            for key in _HEADER_KEYS:
                if found := re.search(rf'"{key}"\s*:\s*', text):
                    self.header[key] = _first_value(text[found.end() :])
            self.damage["header"] += self._tail is not None


def _first_value(text: str) -> Any:
    """Return the JSON value that `text` starts with, mended if need be; None if it cannot be."""
    decoder = json.JSONDecoder(strict=False)
    mended = (
        version.decode() for version, _ in repaired_versions(text[:_MAX_MENDED_BYTES].encode())
    )
    for version in chain([text], mended):
        with suppress(ValueError):
            return decoder.raw_decode(version)[0]
    return None


def _more(pieces: Iterator[bytes], held: bytes) -> bytes:
    """Read as much again as is held, so that a huge event costs linear time. Empty at the end."""
    wanted, taken = min(len(held), MAX_PART_BYTES - len(held)), []
    for piece in filter(None, pieces):
        taken.append(piece)
        if (wanted := wanted - len(piece)) <= 0:
            break
    return b"".join(taken)


def _starts_event(text: bytes, brace: int) -> bool:
    """Tell an event from the value of a key, such as `"args": {"name": ...`."""
    return not text[max(0, brace - 64) : brace].rstrip().endswith((b'":', b'" :'))


def _next_start(text: bytes, position: int) -> int:
    for found in _EVENT_START.finditer(text, position):
        if _starts_event(text, found.start()):
            return found.start()
    return len(text)


def _last_start(text: bytes) -> int:
    brace = len(text)
    while (brace := text.rfind(b"{", 0, brace)) > 0:
        if _EVENT_START.match(text, brace) and _starts_event(text, brace):
            return brace
    return 0
