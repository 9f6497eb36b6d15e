"""Read a gzipped log, also one that a killed job or a full disk cut off."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from leverbook.text.gunzip import inflate


def unpacked(file: IO[bytes], path: Path, warnings: list[str]) -> IO[bytes]:
    """Return the text as a stream. If it is cut off it ends at a whole line, with a warning."""
    return io.BufferedReader(_Joined(_whole_lines(file, path, warnings)), 2**20)


def unpacked_bytes(path: Path, limit: int) -> int:
    """Return the size of the text, or a size past `limit`. That takes far less than parsing it."""
    size = 0
    with path.open("rb") as file, suppress(EOFError):
        for text in inflate(iter(lambda: file.read(2**16), b""), path):
            if (size := size + len(text)) > limit:
                break
    return size


def _whole_lines(file: IO[bytes], path: Path, warnings: list[str]) -> Iterator[bytes]:
    held: list[bytes] = []
    has_lines = False
    try:
        for text in inflate(iter(lambda: file.read(2**16), b""), path):
            if end := text.rfind(b"\n") + 1:
                yield b"".join([*held, text[:end]])
                held, has_lines = [], True
            held.append(text[end:])
    except EOFError:
        if not has_lines:
            raise
        warnings.append(f"{path}: is cut off; what came after its last whole line is missing.")
    else:
        yield b"".join(held)


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._unread = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or memoryview(next(self._pieces, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size
