"""Pyxis and enroot, at the command boundary. The stand-ins follow their documentation."""

import json
import os
import sys

import pytest

from leverbook import InputError, jobs
from support.workloads import run_script, write_workload

# Like the real one, it starts in / with only the image's variables and those that were named.
ENROOT = f"""#!{sys.executable}
import json, os, sys
words = sys.argv[1:]
flags, (image, *command) = words[1 : words.index("--")], words[words.index("--") + 1 :]
pairs = list(zip(flags[::2], flags[1::2]))
print(json.dumps([words[0], image, [v for k, v in pairs if k == "--mount"]]), flush=True)
env = {{"PATH": os.defpath, **{{v: os.environ[v] for k, v in pairs if k == "--env"}}}}
os.chdir("/")
os.execvpe(command[0], command, env)
"""


def site_file(tmp_path, scheduler="slurm", **container):
    (tmp_path / "site.yaml").write_text(
        json.dumps({"scheduler": scheduler, "container": container})
    )
    return tmp_path / "site.yaml"


def test_enroot_gets_the_mounts_the_variables_and_the_folder(tmp_path, monkeypatch):
    (tmp_path / "enroot").write_text(ENROOT)
    (tmp_path / "enroot").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    site = site_file(tmp_path, "local", runtime="enroot", image="torch", binds=["/usr:/host:ro"])
    script = """
        import os, sys
        print(os.environ["RANK"], os.environ["HCAS"], "leverbook_onnode.inject" in sys.modules)
    """
    command = [sys.executable, "train.py"]
    run = run_script(tmp_path, script, site, command=command, ranks_per_node=2, env={"HCAS": "a,b"})
    called, printed = run.logs[1].read_text().splitlines()
    verb, image, mounts = json.loads(called)
    assert (verb, image, printed) == ("start", "torch", "1 a,b True")
    assert f"{run.folder}:{run.folder}:none:x-create=auto,rbind" in mounts
    assert "/usr:/host:none:x-create=auto,rbind,ro" in mounts


def test_pyxis_is_flags_of_srun(tmp_path):
    image = "docker://nvcr.io#nvidia/pytorch:25.06-py3"
    site = jobs.load_site(site_file(tmp_path, runtime="pyxis", image=image, binds=["/data"]))
    workload = jobs.load_workload(write_workload(tmp_path))
    script = jobs.batch_script(workload, site, tmp_path / "run")
    assert "--container-image=nvcr.io#nvidia/pytorch:25.06-py3" in script
    run, code = tmp_path / "run", tmp_path / "workload"
    assert f"--container-mounts={run}:{run},{code}:{code},/data:/data " in script
    assert f"--container-workdir={code}" in script
    with pytest.raises(InputError, match="cannot bind a path with ' '"):
        jobs.batch_script(workload, site, tmp_path / "my run")
    with pytest.raises(InputError, match="outside the container"):
        jobs.batch_script(workload.changed(command="srun python x.py", nodes=2), site, run)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"runtime": "pyxis", "overlay": "x.img"}, "has no overlays"),
        ({"runtime": "pyxis", "scheduler": "local"}, "part of SLURM"),
        ({"runtime": "enroot", "image": "docker://ubuntu"}, "enroot import"),
        ({"runtime": "docker"}, "one of apptainer, pyxis, enroot"),
    ],
)
def test_what_a_runtime_cannot_do_is_refused(tmp_path, keys, said):
    with pytest.raises(InputError, match=said):
        jobs.load_site(site_file(tmp_path, **{"image": "x.sqsh", **keys}))
