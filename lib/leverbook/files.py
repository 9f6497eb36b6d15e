"""Where Leverbook keeps things, and how it reads and writes whole files."""

from __future__ import annotations

import codecs
import json
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from datetime import date
from pathlib import Path
from typing import Any

from leverbook.errors import InputError

PathLike = str | os.PathLike[str]


def shipped(*parts: str) -> Path:
    """Return a path under `notebooks/`, `parameters/` or `templates/`, installed or not."""
    package = Path(__file__).resolve().parent
    root = package / "shipped" if (package / "shipped").is_dir() else package.parents[1]
    return root.joinpath(*parts)


def cache_folder(name: str) -> Path:
    """Return the folder for one kind of cached data. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "leverbook", name)


def decode_text(data: bytes) -> str:
    """Decode text as editors save it: UTF-8 or UTF-16 with a mark, else Windows-1252."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def read_text(path: PathLike) -> str:
    """Read a small file that a person saved, with `\\n` for every kind of line end."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path.") from None
    return decode_text(data).replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write a file atomically and durably."""
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def plain(value: Any) -> Any:
    """Reduce a value to strict JSON types. NaN and infinities become None."""
    if value is None or isinstance(value, bool):
        return value
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, date):
        return value.isoformat()
    if is_dataclass(value) and not isinstance(value, type):
        return plain(asdict(value))
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "to_dict"):
        return plain(value.to_dict("records") if hasattr(value, "columns") else value.to_dict())
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return [plain(item) for item in value]


def write_json(path: PathLike, value: Any) -> None:
    """Write strict JSON atomically."""
    write_text(path, json.dumps(plain(value), indent=1, allow_nan=False) + "\n")


def read_stored(path: PathLike, newest_format: int = 1) -> dict[str, Any]:
    """Read a JSON file that Leverbook wrote, refusing one from a later release."""
    try:
        stored = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: is damaged ({error}); run its stage again.") from None
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{path}: has no format number, so it is not Leverbook's; check the path.")
    if stored["format"] > newest_format:
        raise InputError(
            f"{path}: has format {stored['format']}, and this release reads up to "
            f"{newest_format}; upgrade Leverbook."
        )
    return stored
