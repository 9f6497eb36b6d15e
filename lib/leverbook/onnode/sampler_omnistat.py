"""Run Omnistat around a workload, on the job's first node, with a database of our own.

    sampler_omnistat.py serve FOLDER VICTORIA_METRICS NODES
    sampler_omnistat.py start|stop FOLDER OMNISTAT_USERMODE [ITS ARGUMENTS]

Omnistat's own way to stop its database kills every VictoriaMetrics that the user has. So it is
told that ours is an external server, and is only ever asked to start and stop its exporters.
"""

from __future__ import annotations

import gzip
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

CONFIG = "omnistat.config"
DATABASE = "omnistat-db"
EXPORT = "omnistat.jsonl.gz"
# Stands in the config for what only the first node can know.
DATABASE_ADDRESS = {"host": "@DATABASE_HOST@", "port": "@DATABASE_PORT@"}
START_TIMEOUT_S = 60
CLOCK_MARGIN_S = 86_400
_ADDRESS_FILE = "database.address"


def serve(folder: Path, program: str, nodes: str) -> None:
    """Become the database, on a free port; other nodes can reach it only if the job has some."""
    hosts = nodes.split(",")
    listen, host = ("", hosts[0]) if len(hosts) > 1 else ("127.0.0.1", "127.0.0.1")
    with socket.socket() as probe:
        probe.bind((listen, 0))
        port = probe.getsockname()[1]
    if not shutil.which(program):
        _publish(folder / _ADDRESS_FILE, "")
        sys.exit(f"{program} was not found; set telemetry.victoria_metrics in the site file.")
    _publish(folder / _ADDRESS_FILE, f"{host} {port} {os.getpid()}")
    command = [program, f"-storageDataPath={folder / DATABASE}", f"-httpListenAddr={listen}:{port}"]
    command += ["-retentionPeriod=100y", "-memory.allowedPercent=10", "-loggerLevel=WARN"]
    os.execvpe(program, command, {**os.environ, "GOMAXPROCS": "4"})


def start(folder: Path, omnistat: list[str]) -> None:
    host, port = _wait_for_database(folder)
    config = (folder / CONFIG).read_text()
    for name, value in {"host": host, "port": port}.items():
        config = config.replace(DATABASE_ADDRESS[name], value)
    _publish(folder / CONFIG, config)
    if status := _usermode(folder, omnistat, "--startexporters"):
        sys.exit(f"{omnistat[0]} could not start its exporters (exit {status}).")


def stop(folder: Path, omnistat: list[str]) -> None:
    """Have the exporters push what they hold, then export everything."""
    if DATABASE_ADDRESS["port"] in (folder / CONFIG).read_text():
        return  # They were never started.
    _usermode(folder, omnistat, "--stopexporters")
    port = (folder / _ADDRESS_FILE).read_text().split()[1]
    scratch = folder / f".{EXPORT}"
    try:
        _get(port, "/internal/force_flush").close()
        # By default an export ends at the server's last whole second, and loses later samples.
        everything = {"match[]": '{__name__!=""}', "end": int(time.time()) + CLOCK_MARGIN_S}
        samples = _get(port, f"/api/v1/export?{urlencode(everything)}")
        with samples, gzip.open(scratch, "wb", compresslevel=1) as file:
            shutil.copyfileobj(samples, file)
            is_empty = not file.tell()
    except OSError as error:
        sys.exit(f"The database could not be exported on the node ({error}).")
    if is_empty:
        scratch.unlink()
    else:
        scratch.replace(folder / EXPORT)


def _wait_for_database(folder: Path) -> tuple[str, str]:
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        if (folder / _ADDRESS_FILE).exists():
            address = (folder / _ADDRESS_FILE).read_text().split()
            if not address or not _is_running(address[2]):
                break
            with suppress(OSError):
                _get(address[1], "/health").close()
                return address[0], address[1]
        time.sleep(0.05)
    sys.exit("VictoriaMetrics did not start; its log is beside the ranks' logs.")


def _is_running(pid: str) -> bool:
    try:
        return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _usermode(folder: Path, omnistat: list[str], action: str) -> int:
    if not shutil.which(omnistat[0]):
        sys.exit(f"{omnistat[0]} was not found; set telemetry.omnistat in the site file.")
    command = [*omnistat, "--configfile", str(folder / CONFIG), action]
    # Omnistat starts a job step of its own beside ours, and writes its logs where it stands.
    env = {**os.environ, "SLURM_OVERLAP": "1"}
    # AMD's `amdsmi` module finds its library by this variable, and not by Omnistat's config.
    if rocm := re.search(r"^rocm_path = (.+)", (folder / CONFIG).read_text(), re.MULTILINE):
        env.setdefault("ROCM_PATH", rocm[1])
    return subprocess.call(command, cwd=folder, env=env)


def _get(port: str, path: str) -> IO[bytes]:
    return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=120)


def _publish(path: Path, text: str) -> None:
    scratch = path.with_name(f".{path.name}")
    scratch.write_text(text)
    scratch.replace(path)


if __name__ == "__main__":
    verb, folder_name, *arguments = sys.argv[1:]
    if verb == "serve":
        serve(Path(folder_name), *arguments)
    else:
        {"start": start, "stop": stop}[verb](Path(folder_name), arguments)
