"""A stand-in for `omnistat-usermode` 1.14, which needs AMD GPUs and ssh. Its samples are synthetic.

Like the real one it reads the config, starts a job step, exits 0 when a node has no exporter, and
pushes to the database only when stopped. SILENT_HOST and SILENT_COUNTER deliver nothing, and
CLOCK_AHEAD_S shifts the samples. With EXPORTER_ERROR no exporter starts, and it is logged.
Exporters run on every node of the allocation, so SPARE_HOST delivers though the job leaves it idle.
"""

import argparse
import configparser
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--configfile", required=True)
parser.add_argument("--interval", type=float, default=10)
parser.add_argument("--pushinterval", type=float, default=5)
parser.add_argument("--localjob")
# The options that reach the real one's pkill are unknown here, so they fail.
actions = parser.add_mutually_exclusive_group(required=True)
actions.add_argument("--startexporters", action="store_true")
actions.add_argument("--stopexporters", action="store_true")
arguments = parser.parse_args()

config = configparser.ConfigParser()
config.read_string(Path(arguments.configfile).read_text())
collectors, usermode = config["omnistat.collectors"], config["omnistat.usermode"]
assert collectors.getboolean("enable_amd_smi", True) != collectors.getboolean(
    "enable_rocm_smi", True
)
assert collectors.getboolean("enable_rms", False) and usermode.getboolean("external_victoria")
job_file = Path(config["omnistat.collectors.rms"]["job_detection_file"])

if arguments.startexporters:
    hosts = [socket.gethostname()]
    if not arguments.localjob:
        step = ["srun", "-N", os.environ["SLURM_JOB_NUM_NODES"], "--ntasks-per-node=1", "hostname"]
        hosts = subprocess.run(
            step, check=True, capture_output=True, text=True, timeout=35
        ).stdout.split()
    hosts += os.environ.get("SPARE_HOST", "").split()
    if error := os.environ.get("EXPORTER_ERROR"):
        hosts = []
        Path("exporter.log").write_text(f"Reading runtime-config\n{error}\n")
    job = arguments.localjob or os.environ["SLURM_JOB_ID"]
    state = {"hosts": hosts, "job": job, "start_s": time.time(), "interval_s": arguments.interval}
    job_file.write_text(json.dumps(state))
    sys.exit()

from leverbook.telemetry.synthetic import SyntheticJob, json_lines  # noqa: E402

state, counters = json.loads(job_file.read_text()), [None]
if collectors.getboolean("enable_rocprofiler", False):
    section = "omnistat.collectors.rocprofiler"
    for names in json.loads(config[f"{section}.{config[section]['profile']}"]["counters"]):
        counters += set(names) - {os.environ.get("SILENT_COUNTER")}
seconds = time.time() - state["start_s"]
state["start_s"] += float(os.environ.get("CLOCK_AHEAD_S", 0))
samples = [
    series
    for series in SyntheticJob(**state, seconds=seconds).series()
    if series.labels.get("name") in counters
    and series.labels["instance"] != os.environ.get("SILENT_HOST")
]
address = f"{usermode['external_victoria_endpoint']}:{usermode['external_victoria_port']}"
build_opener(ProxyHandler({})).open(
    f"http://{address}/api/v1/import", b"".join(json_lines(samples))
)
