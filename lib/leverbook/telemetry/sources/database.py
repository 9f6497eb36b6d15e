"""Export an Omnistat user-mode database, which is a VictoriaMetrics data folder.

Any server that opens such a folder rewrites it, and one with the default retention deletes
samples older than a month. So the server only ever sees a copy.
"""

from __future__ import annotations

import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from leverbook.errors import InputError
from leverbook.telemetry.sources.promql import KNOWN_NAMES, Server, all_time, selector

START_TIMEOUT_S = 120
# The release that began to list a partition's parts in parts.json.
PARTS_JSON_SINCE = (1, 90)
_UPGRADE = "put a current victoria-metrics first on PATH"


def database_lines(folder: Path, job: str | None, program: str | None = None) -> Iterator[bytes]:
    """Yield the database as JSON lines: all of it, or the time around one job."""
    program = _find_program(folder, program)
    with tempfile.TemporaryDirectory(prefix="leverbook-") as scratch:
        copy = Path(scratch, "database")
        _copy(folder, copy)
        with _serving(program, copy, folder) as server:
            located = server.locate(job) if job else None
            start, end = located[1] if located else all_time()
            query = {
                "match[]": selector(__name__=KNOWN_NAMES),
                "start": str(start),
                "end": str(end),
            }
            try:
                with server.client.stream("GET", "/api/v1/export", params=query) as response:
                    yield from response.raise_for_status().iter_bytes()
            except httpx.HTTPError as error:
                raise InputError(
                    f"{folder}: could not be exported ({type(error).__name__}); it may be damaged. "
                    "Copy it again once its job has ended."
                ) from None


def _find_program(folder: Path, program: str | None) -> str:
    names = filter(None, [program, "victoria-metrics", "victoria-metrics-prod"])
    if not (found := next(filter(None, map(shutil.which, names)), None)):
        raise InputError(
            f"{folder}: is a VictoriaMetrics database, and victoria-metrics is not on PATH; "
            "install it, or give an export of the database."
        )
    is_new_format = any(folder.glob("indexdb/*/parts.json")) or any(
        folder.glob("data/*/*/parts.json")
    )
    if is_new_format and _predates_new_format(found):
        raise InputError(
            f"{folder}: was written by VictoriaMetrics 1.90 or later, and {found} is too old to "
            f"read it; {_UPGRADE}."
        )
    return found


def _predates_new_format(program: str) -> bool:
    def said(flag: str) -> str:
        done = subprocess.run([program, flag], capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    if version := re.search(r"(\d+)\.(\d+)\.\d+", said("-version")):
        return (int(version[1]), int(version[2])) < PARTS_JSON_SINCE
    # Debian's builds state no version. This flag came shortly before the format changed.
    return "-streamAggr.config" not in said("-help")


def _copy(folder: Path, copy: Path) -> None:
    """Copy the contents without the permissions, since an archived database is read-only."""
    try:
        for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
            if Path(parent) == folder:
                folders[:] = set(folders) - {"cache", "snapshots", "tmp"}
            target = copy / Path(parent).relative_to(folder)
            target.mkdir()
            for name in files:
                shutil.copyfile(Path(parent, name), target / name)
    except OSError as error:
        raise InputError(
            f"{folder}: cannot be copied to {copy.parent} ({error.strerror}); wait until its job "
            "has ended, or point TMPDIR at more room."
        ) from None


def _raise(error: OSError) -> None:
    raise error


@contextmanager
def _serving(program: str, copy: Path, original: Path) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [program, f"-storageDataPath={copy}", f"-httpListenAddr={address}"]
    command += ["-retentionPeriod=100y", "-search.latencyOffset=0", "-loggerLevel=ERROR"]
    # Login nodes often forbid large memory maps.
    command += ["-fs.disableMmap", "-memory.allowedBytes=512MiB"]
    log = copy.with_name("server.log")
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    server = Server(f"http://{address}")
    try:
        if not _comes_up(process, server):
            said = " ".join(log.read_text(errors="replace").split("\n\n")[0].split())[-300:]
            raise InputError(
                f"{original}: {program} could not open it ({said or 'no answer'}). The server may "
                f"be too old for the folder; {_UPGRADE}."
            )
        yield server
    finally:
        server.client.close()
        # The copy is thrown away, so there is nothing to flush.
        process.kill()
        process.wait()


def _comes_up(process: subprocess.Popen[bytes], server: Server) -> bool:
    deadline = time.monotonic() + START_TIMEOUT_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if server.client.get("/health").is_success:
                return True
        time.sleep(0.05)
    return False
