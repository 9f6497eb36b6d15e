"""Where Leverbook keeps things, and how it reads and writes whole files."""

from __future__ import annotations

import atexit
import functools
import itertools
import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, is_dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leverbook.errors import InputError, MissingFieldError, StorageError, storage_error
from leverbook.redaction import hide, hide_values

if TYPE_CHECKING:
    from filelock import BaseFileLock

MAX_TEXT_BYTES = 256 * 2**20
PathLike = str | os.PathLike[str]


def shipped(*parts: str) -> Path:
    """Return a path under `notebooks/`, `parameters/` or `templates/`, installed or not."""
    package = Path(__file__).resolve().parent
    root = package / "shipped" if (package / "shipped").is_dir() else package.parents[1]
    return root.joinpath(*parts)


def cache_folder(name: str) -> Path:
    """Return the folder for one kind of cached data. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "leverbook", name)


@functools.cache
def _temporary_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="leverbook-cache-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def writable_cache_folder(name: str) -> Path:
    """Return `cache_folder(name)`, or one for this process alone if that is read-only or full."""
    with suppress(OSError):
        cache_folder(name).mkdir(parents=True, exist_ok=True)
        # An empty file would fit on a full disk.
        with tempfile.TemporaryFile(dir=cache_folder(name)) as probe:
            probe.write(bytes(4096))
        return cache_folder(name)
    return _temporary_cache() / name


def outputs_folder() -> Path:
    """Return where results go by default. JupyterLab starts its kernels in `notebooks/`."""
    here = Path.cwd()
    return (here.parent if here.name == "notebooks" else here) / "outputs"


def decode_text(data: bytes) -> str:
    """Decode text however an editor saved it."""
    from bs4 import UnicodeDammit

    # It logs a complaint about an empty file.
    text = data and UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return text or ""


def read_bytes(path: PathLike, limit_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Read a whole file, refusing one over the limit before any of it is parsed."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit_bytes
            data = b"" if too_large else file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path.") from None
    if too_large or len(data) > limit_bytes:
        raise InputError(
            f"{path}: is over {limit_bytes / 2**20:g} MiB, the limit for this kind of file; "
            "check that it is the file that you meant."
        )
    return data


def read_text(path: PathLike, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a file that a person saved, with `\\n` for every kind of line end."""
    return decode_text(read_bytes(path, limit_bytes)).replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Turn a full disk, a quota or a read-only folder into a sentence about `path`."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        if explained := storage_error(error.errno, path):
            raise explained from None
        raise


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds."""
    target = Path(path)
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        with writing(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            scratch.replace(target)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: PathLike, text: str, *, keep_secrets: bool = False) -> None:
    """Write a file atomically and durably. Secrets are hidden, unless a job must read them."""
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        file.write(text if keep_secrets else hide(text))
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


def write_json(path: PathLike, value: Any, *, keep_secrets: bool = False) -> None:
    """Write strict JSON atomically."""
    data = plain(value) if keep_secrets else hide_values(plain(value))
    write_text(path, json.dumps(data, indent=1, allow_nan=False) + "\n", keep_secrets=True)


def check_format(found: object, newest: int, source: object) -> None:
    """Refuse a format number from a later release. A file that people type may leave it out."""
    if found is None:
        return
    if not str(found).strip().isdecimal():
        raise InputError(f"{source}: 'format' must be a whole number, not {found!r:.40}; use 1.")
    if int(str(found)) > newest:
        raise InputError(
            f"{source}: has format {found}, from a later release, and this release reads up to "
            f"{newest}; upgrade Leverbook."
        )


def parse_stored(data: bytes, source: object, remedy: str) -> Any:
    """Parse JSON that Leverbook wrote. Asking it for a field that it lacks gives a sentence."""

    class Fields(dict[str, Any]):
        def __missing__(self, name: str) -> Any:
            raise MissingFieldError(f"{source}: lacks the field '{name}'; {remedy}.")

        def __reduce__(self) -> Any:
            return dict, (dict(self),)

    try:
        return json.loads(data, object_pairs_hook=Fields)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: is damaged ({error}); {remedy}.") from None


def read_stored(path: PathLike, newest_format: int = 1) -> dict[str, Any]:
    """Read a JSON file that Leverbook wrote, refusing one from a later release."""
    stored = parse_stored(read_bytes(path), path, "restore it, or run its stage into a new folder")
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise InputError(f"{path}: has no format number, so it is not Leverbook's; check the path.")
    check_format(stored["format"], newest_format, path)
    return stored


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    """Add a line to a journal durably, in place of one that a kill cut short."""
    written = hide_values(plain(record))
    with writing(path), path.open("a+b") as file:
        if size := file.tell():
            file.seek(size - 1)
            if file.read(1) != b"\n":
                whole, _, last = path.read_bytes().rpartition(b"\n")
                if _is_json(last):
                    file.write(b"\n")
                else:
                    file.truncate(len(whole) + bool(whole))
        file.write(json.dumps(written, allow_nan=False).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_records(path: Path, newest_format: int = 1, remedy: str = "") -> list[dict[str, Any]]:
    """Read a journal, leaving out a last line that a kill cut short.

    A damaged line is refused with `remedy`, or skipped if none is given.
    """
    records = []
    *lines, last = (read_bytes(path) if path.exists() else b"").split(b"\n")
    for number, line in enumerate([*lines, last] if _is_json(last) else lines, 1):
        where = f"{path}, line {number}"
        try:
            record = parse_stored(line, where, remedy or "remove the line")
            if not isinstance(record, dict):
                raise InputError(f"{where}: is damaged; {remedy}.")
        except InputError:
            if remedy:
                raise
            continue
        check_format(record.get("format"), newest_format, path)
        records.append(record)
    return records


def _is_json(line: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), dict)
    return False


def set_aside(folder: Path, names: Iterable[str], target: Path | None = None) -> Path:
    """Move the named entries of a folder, in order, to `target` or the next `earlier/N`."""
    numbered = (folder / "earlier" / str(number) for number in itertools.count(1))
    target = target or next(path for path in numbered if not path.exists())
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
        for name in names:
            with suppress(FileNotFoundError):
                (folder / name).rename(target / name)
    return target


def lock_file(path: Path, busy_message: str, wait_s: float = 0) -> BaseFileLock:
    """Take a lock that the system frees when this process dies. The caller releases it."""
    from filelock import FileLock, Timeout

    try:
        # Some parallel file systems are mounted without locks.
        with writing(path.parent), suppress(NotImplementedError):
            # A singleton, so that running a notebook's cell again does not wait for itself.
            lock = FileLock(path, is_singleton=True)
            lock.acquire(timeout=wait_s)
    except Timeout:
        raise InputError(busy_message) from None
    return lock
