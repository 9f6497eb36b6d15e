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

_DATABASE_FOLDERS = ("data/small", "data/big", "indexdb")


def save_source(source: str, target: Path, job: str | None, window: Window | None) -> Path:
    """Return the path to read: `target` for a server or a database, else the source itself."""
    if is_url(source):
        from leverbook.telemetry.sources.promql import Server

        refuse_credentials(source)
        server = Server(source, os.environ.get(TOKEN_VARIABLE, ""))
        with server.client:
            return write_export(server.export(job, window), target, source)
    path = Path(source).expanduser().absolute()
    if not os.path.exists(path):
        raise InputError(f"{source}: does not exist; give a file, a folder or an http(s) address.")
    if any(os.path.isdir(path / name) for name in _DATABASE_FOLDERS):
        from leverbook.telemetry.sources.database import export_database

        return write_export(export_database(path, job), target, source)
    return path


def write_export(chunks: Iterable[bytes], target: Path, source: str) -> Path:
    """Write JSON lines, compressed. Nothing is left behind if there are none."""
    with replacing(target) as scratch, igzip.open(scratch, "wb", compresslevel=1) as file:
        if not sum(map(file.write, chunks)):
            raise InputError(
                f"{source}: has no samples of any metric that Leverbook knows for that time; "
                "check that the exporters ran."
            )
    return target
