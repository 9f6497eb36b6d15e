"""Protobuf's wire format, for one message or for a million at once.

The protobuf library would make an object of every event and stat, which takes several times the
time and memory that a large profile is allowed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
MAX_FIELDS = 10_000


def varint(data: Any, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[at]) & 128:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
        if shift > 63:
            raise ValueError("a number never ends")
    return value | byte << shift, at + 1


def fields(data: Any, at: int, end: int) -> Iterator[tuple[int, int, int | None]]:
    """Yield each field's number, and its value and None, or where its bytes start and end."""
    while at < end:
        key, at = varint(data, at)
        if (kind := key & 7) == VARINT:
            value, at = varint(data, at)
            yield key >> 3, value, None
            continue
        if kind not in (BYTES, FIXED64, FIXED32):
            raise ValueError("a field is of no known type")
        size, at = varint(data, at) if kind == BYTES else (8 if kind == FIXED64 else 4, at)
        if at + size > end:
            raise ValueError("a message runs past its end")
        yield key >> 3, at, (at := at + size)


class Message:
    """A small message, by field number. An absent field reads as protobuf's default."""

    def __init__(self, data: bytes) -> None:
        self._values: defaultdict[int, list[Any]] = defaultdict(list)
        for number, value, end in fields(data, 0, len(data)):
            self._values[number].append(value if end is None else data[value:end])

    def has(self, number: int) -> bool:
        return bool(self._values[number])

    def integer(self, number: int) -> int:
        return next((v for v in self._values[number] if isinstance(v, int)), 0)

    def raw(self, number: int) -> bytes:
        return next((v for v in self._values[number] if isinstance(v, bytes)), b"")

    def text(self, number: int) -> str:
        return self.raw(number).decode(errors="replace")

    def message(self, number: int) -> Message:
        return Message(self.raw(number))

    def messages(self, number: int) -> list[Message]:
        return [Message(value) for value in self._values[number] if isinstance(value, bytes)]

    def integers(self, number: int) -> list[int]:
        """A repeated number, packed or not."""
        found = []
        for value in self._values[number]:
            if isinstance(value, int):
                found.append(value)
                continue
            at = 0
            while at < len(value):
                one, at = varint(value, at)
                found.append(one)
        return found


def varints(data: np.ndarray, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    byte = data[at]
    value, after = (byte & 127).astype(np.int64), at + 1
    rows = np.flatnonzero(byte >= 128)
    for shift in range(7, 70, 7):
        if not len(rows):
            break
        byte = data[after[rows]]
        value[rows] |= (byte & 127).astype(np.int64) << shift
        after[rows] += 1
        rows = rows[byte >= 128]
    return value, after


def all_fields(
    data: np.ndarray, at: np.ndarray, end: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """Step through many messages together, yielding the next field of each that has one.

    Each yield is the messages' rows, the fields' keys, their values or starts, and their ends.
    """
    rows = np.flatnonzero(at < end)
    at, end = at[rows], end[rows]
    for _ in range(MAX_FIELDS):
        if not len(rows):
            return
        key, start = varints(data, at)
        kind = key & 7
        value, after = varints(data, start)
        is_sized = kind == BYTES
        at = after + np.where(is_sized, value, 0)
        value = np.where(is_sized, after, value)
        if (is_fixed := kind & 1 == 1).any():
            at = np.where(is_fixed, start + np.where(kind == FIXED64, 8, 4), at)
            value = np.where(is_fixed, start, value)
        if ((at > end) | (at <= start)).any():
            raise ValueError("a message runs past its end")
        yield rows, key, value, at
        if not (more := at < end).all():
            rows, at, end = rows[more], at[more], end[more]
    raise ValueError("an event has too many fields")
