"""Small workloads for tests, and waiting for what a job does."""

import textwrap
import time
from pathlib import Path

import yaml

from leverbook import jobs

# For what takes a second or two on an idle machine.
PATIENCE_SECONDS = 400
# Says that it has begun, and ends when the test lets it.
WAITS = """
import os, pathlib, sys, time
work = pathlib.Path(sys.argv[1])
with open(work / "began", "a") as file:
    file.write(os.environ.get("RANK", "0") + "\\n")
while not (work / "go").exists():
    time.sleep(0.05)
"""
# Before such a script: prints its process id, then keeps a slow start from passing for a stall.
_SAYS = 'echo $$; until grep -qsx "${RANK-0}" "$3/began"; do echo; sleep 0.2; done & exec "$@"'
SAYS_UNTIL_IT_BEGINS = ["sh", "-c", _SAYS, "sh"]


def write_workload(folder, script="", **keys):
    """Write a script and its workload file, and return the file's path."""
    folder = Path(folder, "workload")
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(textwrap.dedent(script))
    keys = {"command": "{python} train.py {run_dir}", "stall_time": "3m", **keys}
    (folder / "workload.yaml").write_text(yaml.safe_dump(keys))
    return folder / "workload.yaml"


def run_script(folder, script="", site=None, **keys):
    workload = jobs.load_workload(write_workload(folder, script, **keys))
    return jobs.launch(workload, jobs.load_site(site), Path(folder, "run"))


def wait_for(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result
