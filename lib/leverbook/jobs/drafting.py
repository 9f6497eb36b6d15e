"""Draft a site file from what this machine shows."""

from __future__ import annotations

import json
import os
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path

import jinja2

from leverbook.errors import InputError
from leverbook.files import shipped
from leverbook.jobs import slurm
from leverbook.text.durations import clock

# With none of these, sinfo would search the network for a controller that is not there.
_SLURM_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER")
_SLURM_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf", "/run/munge/munge.socket.2")
_SCRATCH_VARIABLES = ("SCRATCH", "PSCRATCH", "MEMBERWORK", "WORK")
_SCRATCH_ROOTS = ("scratch", "lustre/scratch", "gpfs/scratch", "work")
_LOCAL_ROOTS = ("local", "localscratch", "scratch/local", "mnt/nvme", "raid")


def draft_site(root: Path = Path("/")) -> str:
    """Return the text of a site file. `root` is where `sys`, `proc` and scratch are looked for."""
    partitions = _partitions()
    user = os.environ.get("USER", "")
    scratches = [Path(os.environ[name]) for name in _SCRATCH_VARIABLES if os.environ.get(name)]
    scratches += [root / name / user for name in _SCRATCH_ROOTS if user]
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["yaml"] = json.dumps
    template = shipped("templates", "site.yaml.j2").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        partitions=partitions,
        account=os.environ.get("SBATCH_ACCOUNT"),
        scratch=_first_writable(scratches),
        local_scratch=_first_writable([root / name for name in _LOCAL_ROOTS]),
        hcas=sorted(path.name for path in root.glob("sys/class/infiniband/*")),
        interface=_default_interface(root),
        gpus=_local_gpus(root),
        has_apptainer=bool(shutil.which("apptainer")),
    )


def _partitions() -> list[dict[str, object]]:
    """Return each partition that is up, the likeliest first: with GPUs, then the default."""
    if not (any(map(os.environ.get, _SLURM_VARIABLES)) or any(map(os.path.exists, _SLURM_FILES))):
        return []
    try:
        nodes = [node for node in slurm.nodes() if node.partition_is_up]
    except InputError:
        return []
    nodes.sort(key=lambda node: (not node.gpus, not node.is_default))
    found: list[dict[str, object]] = []
    for name in dict.fromkeys(node.partition for node in nodes):
        members = [node for node in nodes if node.partition == name]
        [((gpus, cpus), _)] = Counter((node.gpus, node.cpus) for node in members).most_common(1)
        limit = members[0].limit_s and clock(members[0].limit_s)
        found.append(
            {"name": name, "nodes": len(members), "gpus": gpus, "cpus": cpus, "limit": limit}
        )
    return found


def _first_writable(paths: list[Path]) -> str | None:
    return next((str(p) for p in paths if os.path.isdir(p) and os.access(p, os.W_OK)), None)


def _default_interface(root: Path) -> str | None:
    with suppress(OSError):
        for line in (root / "proc/net/route").read_text().splitlines():
            if line.split()[1:2] == ["00000000"]:
                return line.split()[0]
    return None


def _local_gpus(root: Path) -> int:
    count = len(list(root.glob("proc/driver/nvidia/gpus/*")))
    for path in root.glob("sys/class/kfd/kfd/topology/nodes/*/gpu_id"):
        with suppress(OSError):
            count += path.read_text().strip() != "0"
    return count
