"""A real three-node SLURM cluster in private namespaces, for as long as a test needs it."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

SCRIPT = Path(__file__).with_suffix(".sh")
COMMANDS = ("sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
# Jobs inherit PATH, so a shim must also work from inside the cluster.
SHIM = """#!/bin/sh
[ "$(readlink /proc/self/ns/net)" = '{network}' ] && exec {program} "$@"
echo "{name} $*" >>{folder}/calls.log
exec {folder}/in {program} "$@"
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        network = os.readlink(f"/proc/{(folder / 'init.pid').read_text().strip()}/ns/net")
        (folder / "bin").mkdir()
        for name in COMMANDS:
            shim, program = folder / "bin" / name, shutil.which(name, path=os.defpath)
            shim.write_text(SHIM.format(name=name, program=program, folder=folder, network=network))
            shim.chmod(0o755)
        self.env = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }

    @contextmanager
    def entered(self):
        """Make SLURM's commands reach this cluster from this process."""
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.env.items():
                patch.setenv(name, value)
            yield self

    def run(self, *argv, check=True):
        """Run any command inside the cluster, and return what it printed."""
        command = [self.folder / "in", *map(str, argv)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def daemon(self, node):
        """Return the process id, inside the cluster, of a node's slurmd."""
        return (self.folder / "run" / f"slurmd-{node}.pid").read_text().strip()

    def on_node(self, node, *argv):
        """Run a command with the mounts of one node."""
        return self.run("nsenter", "--target", self.daemon(node), "--mount", "--uts", *argv)

    def calls(self):
        """Return the SLURM commands that were run from outside, oldest first."""
        log = self.folder / "calls.log"
        return log.read_text().splitlines() if log.exists() else []

    def site(self, folder, **keys):
        path = Path(folder, "site.yaml")
        path.write_text(yaml.safe_dump({"partition": "batch", **keys}))
        return path


@contextmanager
def running_cluster(accounting="none"):
    """Start a cluster whose accounting is "none", "jobcomp" or "dbd", or skip the test."""
    needed = ["slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip"]
    needed += ["slurmdbd", "mariadbd"] if accounting == "dbd" else []
    if os.geteuid():
        pytest.skip("the SLURM test cluster needs root")
    if missing := [name for name in needed if not shutil.which(name)]:
        pytest.skip(f"the SLURM test cluster needs {', '.join(missing)}")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("the SLURM test cluster needs namespaces, which are not allowed here")
    # Short, because it holds sockets.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        try:
            if subprocess.run(["bash", SCRIPT, "up", folder, accounting]).returncode:
                logs = [f"{p.name}:\n{p.read_text()[-1000:]}" for p in folder.glob("log/*")]
                pytest.fail("the cluster did not start\n" + "\n".join(logs))
            yield Cluster(folder)
        finally:
            subprocess.run(["bash", SCRIPT, "down", folder])
