"""Sample this node until SIGTERM: `sampler.py FOLDER HOST SECONDS`.

It keeps what nvidia-smi, amd-smi and /proc say as raw text, one file each. The SMI tools run in
their own watch modes, since starting one for every sample would take most of a core.
"""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

FORMAT = 1
LIST_TIMEOUT_S = 30
_NVIDIA_FIELDS = (
    "timestamp,index,name,uuid,pci.bus_id,utilization.gpu,utilization.memory,memory.used,memory.total,"
    "power.draw,clocks.sm,clocks.mem,temperature.gpu"
)
_NVIDIA_EXTRAS = (
    ",power.limit,temperature.memory,clocks_throttle_reasons.active,"
    "ecc.errors.corrected.volatile.total,ecc.errors.uncorrected.volatile.total"
)
# amd-smi's lists of video engines are three quarters of its output.
_LIST_CELL = re.compile(rb'"\[[^"]*\]"')


def smi_commands(interval_s: float) -> dict[str, list[list[str]]]:
    """Return each tool's commands, the fullest first: one unknown field fails a whole query."""
    nvidia = ["nvidia-smi", "--format=csv", "-lms", str(round(interval_s * 1000))]
    amd = ["amd-smi", "metric", "--usage", "--power", "--clock", "--temperature", "--mem-usage"]
    watch = ["--csv", "--watch", str(math.ceil(interval_s))]
    query = f"--query-gpu={_NVIDIA_FIELDS}"
    return {
        "nvidia-smi": [[*nvidia, query + _NVIDIA_EXTRAS], [*nvidia, query]],
        "amd-smi": [
            [*amd, "--energy", "--ecc", *watch],
            amd + watch,
            ["amd-smi", "monitor", *watch],
        ],
    }


def save_amd_addresses(path: Path) -> None:
    """Keep `amd-smi list`: the log has only indices, and they are not those that HIP uses."""
    with suppress(OSError, subprocess.TimeoutExpired):
        listing = subprocess.run(
            ["amd-smi", "list", "--json"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=LIST_TIMEOUT_S,
            check=False,
        )
        path.write_bytes(listing.stdout)


class Watch(threading.Thread):
    """Copy one tool's output to a file, whole lines only."""

    def __init__(self, commands: list[list[str]], path: Path) -> None:
        super().__init__(daemon=True)
        self._commands, self._path = commands, path
        self._process: subprocess.Popen[bytes] | None = None
        self._ending = False
        self._lock = threading.Lock()

    def run(self) -> None:
        # nvidia-smi writes local time without a zone, and amd-smi buffers its output.
        env = {**os.environ, "TZ": "UTC", "LC_ALL": "C", "PYTHONUNBUFFERED": "1"}
        for command in self._commands:
            with self._lock:
                if self._ending:
                    return
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=env
                )
            if self._copy(self._process):
                return

    def _copy(self, process: subprocess.Popen[bytes]) -> bool:
        lines = iter(process.stdout or ())
        for header in lines:
            if header.startswith(b"timestamp"):
                with self._path.open("ab", buffering=0) as file:
                    file.write(header)
                    for line in lines:
                        if line != header and line.endswith(b"\n"):
                            file.write(_LIST_CELL.sub(b"", line))
                return True
            print(header.decode(errors="replace").rstrip(), flush=True)
        process.wait()
        return False

    def end(self) -> None:
        with self._lock:
            self._ending = True
            if self._process:
                self._process.kill()
                self._process.wait()
        self.join(1)


def read_proc() -> dict[str, object]:
    moment: dict[str, object] = {"time": round(time.time(), 3), "cores": os.cpu_count()}
    wanted = {
        "stat": r"cpu .*",
        "meminfo": r"Mem(?:Total|Available):.*",
        "net/dev": r" *\S+: *\d.*",
        "diskstats": r" *\d+ +\d+ (?!loop|ram|dm-).*",
    }
    for name, pattern in wanted.items():
        with suppress(OSError):
            text = Path("/proc", name).read_text()
            moment[name] = "\n".join(re.findall(f"^{pattern}", text, re.MULTILINE))
    return moment


def main(folder: Path, host: str, interval_s: float) -> None:
    # Blocked before any thread exists, so that only the wait below sees them.
    endings = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    folder.mkdir(parents=True, exist_ok=True)
    # Many sites leave ROCm's programs off PATH.
    rocm = os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "bin")
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + os.pathsep + rocm
    watches = [
        Watch(commands, folder / f"{host}.{tool}.csv")
        for tool, commands in smi_commands(interval_s).items()
        if shutil.which(tool)
    ]
    for watch in watches:
        watch.start()
    listing = threading.Thread(
        target=save_amd_addresses, args=[folder / f"{host}.amd-smi.list.json"], daemon=True
    )
    listing.start()
    parent, ended = os.getppid(), False
    try:
        with (folder / f"{host}.proc.jsonl").open("w", buffering=1) as file:
            header = {"format": FORMAT, "host": host, "ticks_per_s": os.sysconf("SC_CLK_TCK")}
            print(json.dumps(header), json.dumps(read_proc()), sep="\n", file=file)
            while not ended:
                ended = bool(signal.sigtimedwait(endings, interval_s)) or os.getppid() != parent
                print(json.dumps(read_proc()), file=file)
    finally:
        for watch in watches:
            watch.end()
        listing.join(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
