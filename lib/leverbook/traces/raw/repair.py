"""Mend the text of one event that Kineto wrote badly."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

EVENT_KEYS = rb"(?:ph|cat|name|pid|tid|ts|dur|args|id|bp|s)"
# A name runs to the quote before the next key of an event, whatever it holds.
_NAME = re.compile(rb'("name"\s*:\s*")(.*?)("\s*(?:,\s*"%b"\s*:|\}[\s,]*$))' % EVENT_KEYS, re.S)
_OTHER_TEXT = re.compile(
    rb'("\s*:\s*")(.*?)("\s*(?:,\s*"[\w ()/%.-]{1,60}"\s*:|\}\s*[,}\]]|\}\s*$))', re.S
)
_STRING = rb'"(?:[^"\\]|\\.)*+"'
# Strings are matched first in each of these, so that nothing inside one is touched.
_NO_VALUE = re.compile(rb"(%b)|:\s*(?=[,}])" % _STRING)
_NOT_A_NUMBER = re.compile(rb"(%b)|[-+]?\b(?:inf(?:inity)?|nan(?:\(\w*\))?)(?!\w)" % _STRING, re.I)
_SPARE_COMMA = re.compile(rb"(%b)|,\s*(?=[,}\]])" % _STRING)
# Arguments usually end the event, and their strings can hold braces, as C++ lambdas' names do.
_ARGS = re.compile(rb'"args"\s*:\s*\{(?:[^{}]*\}(?=\s*[,}])|.*\}(?=\s*\}))', re.S)
_CORRELATION = re.compile(rb'"correlation"\s*:\s*(\d+)\s*[,}]')


def repaired_versions(event: bytes) -> Iterator[tuple[bytes, list[str]]]:
    """Yield ever more mended versions of an event, each with the faults mended so far."""
    faults: list[str] = []
    for fault, mend in _MENDERS:
        if (mended := mend(event)) != event:
            event = mended
            faults = [*faults, fault]
            yield event, faults


def _as_utf8(event: bytes) -> bytes:
    return event.decode(errors="replace").encode()


def _escaped(text: bytes) -> bytes:
    try:
        json.loads(b'"%b"' % text).encode()
    except ValueError:
        return json.dumps(text.decode())[1:-1].encode()
    return text


def _escape_name(event: bytes) -> bytes:
    return _NAME.sub(lambda m: m[1] + _escaped(m[2]) + m[3], event, count=1)


def _escape_other_text(event: bytes) -> bytes:
    parts, position = [], 0
    while found := _OTHER_TEXT.search(event, position):
        parts += [event[position : found.start(2)], _escaped(found[2]), b'"']
        position = found.end(2) + 1
    return b"".join([*parts, event[position:]])


def _drop_args(event: bytes) -> bytes:
    """Keep the times and the link to the launch of an event whose arguments are beyond repair."""
    # Two events run together must not lend each other their fields.
    if not (args := _ARGS.search(event)) or b'"ts"' in args[0]:
        return event
    correlation = _CORRELATION.search(args[0])
    kept = b'"args": {"correlation": %b}' % (correlation[1] if correlation else b"null")
    return event[: args.start()] + kept + event[args.end() :]


_MENDERS = (
    ("encoding", _as_utf8),
    ("escape", _escape_name),
    ("no_value", lambda event: _NO_VALUE.sub(lambda m: m[1] or b": null", event)),
    ("not_a_number", lambda event: _NOT_A_NUMBER.sub(lambda m: m[1] or b"null", event)),
    ("comma", lambda event: _SPARE_COMMA.sub(lambda m: m[1] or b"", event)),
    ("escape", _escape_other_text),
    ("args", _drop_args),
)
