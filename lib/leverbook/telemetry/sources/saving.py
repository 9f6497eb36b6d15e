"""Save what a server or a database holds as an export, so that every source ends as files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from isal import igzip

from leverbook.errors import InputError
from leverbook.files import replacing
from leverbook.telemetry.series import Window
from leverbook.telemetry.sources.address import TOKEN_VARIABLE, is_url, refuse_credentials
from leverbook.telemetry.sources.files import MAX_EXPORT_BYTES

_DATABASE_FOLDERS = ("data/small", "data/big", "indexdb")


def save_source(
    source: str, target: Path, job: str | None, window: Window | None, warnings: list[str]
) -> Path:
    """Return the path to read: `target` for a server or a database, else the source itself."""
    if is_url(source):
        from leverbook.telemetry.sources.promql import Server

        refuse_credentials(source)
        server = Server(source, os.environ.get(TOKEN_VARIABLE, ""))
        with server.client:
            write_export(server.export(job, window), target, source)
        warnings += server.warnings
        return target
    path = Path(source).expanduser().absolute()
    if not os.path.exists(path):
        raise InputError(f"{source}: does not exist; give a file, a folder or an http(s) address.")
    if any(os.path.isdir(path / name) for name in _DATABASE_FOLDERS):
        return export_database(path, target, job)
    return path


def export_database(
    folder: Path, target: Path, job: str | None = None, program: str | None = None
) -> Path:
    """Write a VictoriaMetrics data folder as an export: all of it, or the time around one job."""
    # Imported here, like the server's client, because httpx is slow to load.
    from leverbook.telemetry.sources.database import database_lines

    return write_export(database_lines(folder, job, program), target, str(folder))


def write_export(chunks: Iterable[bytes], target: Path, source: str) -> Path:
    """Write JSON lines, compressed. Nothing is left behind if there are none."""
    with replacing(target) as scratch, igzip.open(scratch, "wb", compresslevel=1) as file:
        size = 0
        for chunk in chunks:
            if (size := size + file.write(chunk)) > MAX_EXPORT_BYTES:
                raise InputError(
                    f"{source}: gave over {MAX_EXPORT_BYTES / 2**20:,g} MiB, the limit for "
                    "telemetry; choose one job with --job, or export a shorter time."
                )
        if not size:
            raise InputError(
                f"{source}: has no samples of any metric that Leverbook knows for that time; "
                "check that the exporters ran."
            )
    return target
