"""From `launch` to `analyze`: stand-ins for Omnistat and the SMI tools, and a real database."""

import configparser
import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest
import yaml

from leverbook import InputError
from leverbook.jobs import Site, Workload, launch, load_site, load_workload, read_run
from leverbook.jobs.collectors import collect, sidecars
from leverbook.jobs.sidecars import RunPlan
from leverbook.onnode import sampler
from leverbook.telemetry import gpu_usage, host_usage, measure_energy, read_telemetry, run_foms
from leverbook.telemetry.synthetic import MATRIX_COUNTER
from support import ROOT, leverbook, read_result
from support.amd_node import wait_until
from support.cluster import running_cluster
from support.telemetry import needs, victoria_metrics

TRAINING = """
import sys, time, torch
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
for step in range(25):
    time.sleep(0.04)
    optimizer.step()
"""


def program(folder, name, text):
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)
    return str(folder / name)


def omnistat(folder, **keys):
    needs("victoria-metrics")
    script = ROOT / "tests" / "support" / "omnistat_usermode.py"
    stand_in = program(
        folder, "omnistat-usermode", f'#!/bin/sh\nexec {sys.executable} {script} "$@"\n'
    )
    return {"omnistat": stand_in, "interval_s": 0.05, **keys}


def saved(path, **keys):
    path.write_text(yaml.safe_dump(keys))
    return path


def servers_of(folder):
    return [
        p
        for p in psutil.process_iter(["cmdline"])
        if f"={folder}" in " ".join(p.info["cmdline"] or [])
    ]


@pytest.mark.slow
@pytest.mark.long
def test_a_good_job_goes_the_whole_way(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(TRAINING)
    workload = saved(
        tmp_path / "job.yaml", command=f"{sys.executable} train.py", samples_per_step=10
    )
    telemetry = omnistat(tmp_path, counters=[MATRIX_COUNTER, "FETCH_SIZE"])
    site = saved(tmp_path / "site.yaml", scheduler="local", telemetry=telemetry)
    with victoria_metrics(tmp_path / "unrelated") as unrelated:
        done = leverbook("launch", workload, "--site", site, "--out", tmp_path / "run")
        assert httpx.get(f"{unrelated}/health", trust_env=False).is_success
    assert done.returncode == 0, done.stderr
    assert "Hardware counters are on" in done.stderr
    assert "Kernel tracing is off" in done.stderr
    assert not servers_of(tmp_path)

    # Elsewhere, and with no VictoriaMetrics.
    run = read_run((tmp_path / "run").rename(tmp_path / "moved"))
    done = leverbook("analyze", run.folder, "--out", tmp_path / "analysis", env={"PATH": ""})
    assert done.returncode == 0, done.stderr
    foms, watts = read_result(tmp_path / "analysis")["foms"], 4 * 600
    assert foms["energy_j"] == pytest.approx(watts * (run.window[1] - run.window[0]), rel=0.02)
    assert foms["energy_per_sample_j"] == pytest.approx(watts / run.foms["samples_per_s"], rel=0.02)
    assert foms["matrix_tflops"] == pytest.approx(400, rel=0.02)
    assert run_foms(run).items() <= foms.items()


@pytest.mark.slow
@pytest.mark.long
def test_a_failed_job_on_slurm_keeps_its_samples_and_says_what_is_missing(tmp_path):
    workload = saved(tmp_path / "job.yaml", command="sh -c 'sleep 1; exit 3'", nodes=3)
    telemetry = omnistat(tmp_path, counters=[MATRIX_COUNTER, "FETCH_SIZE"])
    silent = {"SILENT_HOST": "node02", "SILENT_COUNTER": "FETCH_SIZE"}
    with running_cluster() as cluster:
        site = cluster.site(tmp_path, telemetry=telemetry)
        arguments = ["launch", workload, "--site", site, "--out", tmp_path / "run"]
        done = leverbook(*arguments, env=cluster.env | silent)
        assert not servers_of(tmp_path)
    assert done.returncode == 1, done.stderr
    warnings = " ".join(read_result(tmp_path / "run")["warnings"])
    assert "no GPU samples from node02, so the built-in sampler's were used" in warnings
    assert "only zeros: FETCH_SIZE." in warnings

    done = leverbook("analyze", tmp_path / "run", "--out", tmp_path / "analysis")
    assert done.returncode == 0, done.stderr
    foms = read_result(tmp_path / "analysis")["foms"]
    assert foms["mean_power_w"] == pytest.approx(8 * 600, rel=0.02)
    assert foms["hbm_read_gb_per_s"] is None


def launched(folder, command, telemetry):
    workload = load_workload(saved(folder / "job.yaml", command=command))
    site = load_site(saved(folder / "site.yaml", scheduler="local", telemetry=telemetry))
    return launch(workload, site, folder / "run")


def until_sampled(files):
    """A workload that lasts until the sampler has written four lines to one of the run's files."""
    return f"sh -c 'until [ $(cat run/{files} | wc -l) -gt 3 ]; do sleep 0.1; done'"


@pytest.mark.slow
@pytest.mark.long
def test_our_sampler_stands_in_when_omnistats_exporters_fail_in_silence(tmp_path, monkeypatch):
    program(tmp_path, "nvidia-smi", SMI_TOOLS["nvidia-smi"])
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("EXPORTER_ERROR", "ERROR: Unable to load SMI library.")
    run = launched(tmp_path, until_sampled("telemetry-backup/*-smi.csv"), omnistat(tmp_path))
    [said] = [warning for warning in run.warnings if "Omnistat" in warning]
    assert "built-in sampler's were used" in said
    assert "Unable to load SMI library" in said
    assert collect(run) == [said]
    assert not (run.folder / "telemetry-backup").exists()
    telemetry = read_telemetry(run.telemetry_folder, run=run)
    assert (measure_energy(telemetry).mean_power_w, telemetry.warnings) == (pytest.approx(500), [])


@pytest.mark.slow
def test_an_idle_node_of_the_allocation_is_not_counted(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARE_HOST", "spare01")
    run = launched(tmp_path, "sleep 0.3", omnistat(tmp_path))
    assert not list(run.telemetry_folder.glob("*.proc.jsonl"))
    for telemetry in (read_telemetry(run.folder), read_telemetry(run.folder, run=run)):
        assert measure_energy(telemetry).mean_power_w == pytest.approx(4 * 600, rel=0.02)
        assert measure_energy(telemetry).coverage == pytest.approx(1)
        assert "did not run on spare01" in telemetry.warnings[0]


@pytest.mark.slow
def test_an_omnistat_that_nobody_asked_for_cannot_fail_the_run(tmp_path, monkeypatch):
    needs("victoria-metrics")
    program(tmp_path, "omnistat-usermode", "#!/bin/sh\nexit 4\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    run = launched(tmp_path, until_sampled("telemetry-backup/*.proc.jsonl"), {"interval_s": 0.05})
    assert not run.failure
    assert read_telemetry(run.folder).hosts == run.nodes


@pytest.mark.slow
def test_a_job_killed_before_its_export_is_exported_afterwards(tmp_path):
    run = launched(tmp_path, "sleep 0.3", omnistat(tmp_path))
    on_node = read_telemetry(run.telemetry_folder).table()
    (run.telemetry_folder / "omnistat.jsonl.gz").unlink()
    assert collect(run) == []
    assert len(read_telemetry(run.telemetry_folder).table()) == len(on_node)


@pytest.mark.slow
def test_samples_from_a_clock_that_is_ahead_are_exported(tmp_path, monkeypatch):
    monkeypatch.setenv("CLOCK_AHEAD_S", "600")
    run = launched(tmp_path, "sleep 0.3", omnistat(tmp_path))
    assert read_telemetry(run.telemetry_folder).span.start_s > run.ended


@pytest.mark.slow
def test_the_workload_does_not_run_when_omnistat_cannot_start(tmp_path):
    broken = program(tmp_path, "broken", "#!/bin/sh\nexit 4\n")
    run = launched(tmp_path, "touch ran", omnistat(tmp_path, omnistat=broken))
    assert "could not start its exporters (exit 4)" in run.failure.message
    assert not (tmp_path / "ran").exists()
    assert not servers_of(tmp_path)


def planned(folder, env=None, **telemetry):
    site = Site(telemetry=telemetry, path=folder / "site.yaml")
    workload = Workload(command="true", env=env or {})
    return sidecars(RunPlan(workload, site, folder / "run", folder, uses_slurm=True))


@pytest.mark.parametrize(
    ("telemetry", "cause"),
    [
        ({"counters": ["FETCH_SIZE", "WRITE_SIZE"]}, "cannot count both"),
        ({"counters": [f"SQ_{number}" for number in range(9)]}, "9 SQ_ counters"),
        ({"counters": [["A"], ["B"]], "counter_mode": "constant"}, "takes one set"),
        ({"counters": ["A"], "counter_mode": "gpu-id"}, "two or more sets"),
        ({"counters": ["A, B"]}, "no counter's name"),
        ({"counters": ["A"], "collector": "sampler"}, "need Omnistat"),
        ({"kernel_trace": True}, "kernel_trace_library is not set"),
        ({"kernel_trace": True, "kernel_trace_library": "trace.so"}, "trace.so does not exist"),
        ({"omnistat": "./missing"}, "not a program"),
        ({"interval_s": 0}, "interval_s"),
        ({"intervall_s": 1}, "did you mean 'interval_s'"),
    ],
)
def test_settings_that_cannot_work_are_refused(telemetry, cause, tmp_path):
    with pytest.raises(InputError, match=f"site.yaml: .*{cause}"):
        planned(tmp_path, **telemetry)


def test_a_folder_that_omnistats_shell_would_split_is_refused(tmp_path):
    with pytest.raises(InputError, match="choose a plain --out"):
        planned(tmp_path / "my runs", collector="omnistat")


def test_the_config_and_the_workload_agree_on_ports_and_switches(tmp_path):
    (tmp_path / "trace.so").touch()
    sets = [["FETCH_SIZE"], ["WRITE_SIZE"]]
    keys = {"port": 8333, "counters": sets, "kernel_trace_library": "trace.so"}
    _, exporters, _ = planned(tmp_path, {"OMNISTAT_KERNEL_TRACE": "1"}, **keys)
    config = configparser.ConfigParser()
    config.read_string(exporters.files[str(tmp_path / "run/telemetry/omnistat.config")])
    assert (
        config["omnistat.collectors"]["port"]
        == exporters.env["OMNISTAT_TRACE_ENDPOINT_PORT"]
        == "8333"
    )
    assert config.getboolean("omnistat.collectors", "enable_kernel_trace")
    assert exporters.binds == [exporters.env["ROCP_TOOL_LIBRARIES"]] == [str(tmp_path / "trace.so")]
    profile = config["omnistat.collectors.rocprofiler.leverbook"]
    assert (profile["sampling_mode"], json.loads(profile["counters"])) == ("gpu-id", sets)
    assert "Kernel tracing is on." in exporters.notes
    assert planned(tmp_path, collector="none") == []


# Each follows a real log. The first lacks the optional fields, as an older driver does.
SMI_TOOLS = {
    "nvidia-smi": """#!/bin/sh
case "$*" in *ecc*) echo 'Field "ecc" is not a valid field to query.'; exit 2;; esac
echo "timestamp, index, name, pci.bus_id, utilization.gpu [%], power.draw [W]"
while :; do echo "$(date '+%Y/%m/%d %H:%M:%S.%3N'), 0, H100, 00000000:C5:00.0, 90 %, 500.00 W"
sleep 0.05; done
""",
    "amd-smi": """#!/bin/sh
if [ $1 = list ]; then echo '[{"gpu": 0, "bdf": "0000:C5:00.0", "partition_id": 0}]'; exit; fi
echo "'CTRL' + 'C' to stop watching output:"
now=$(date +%s)
for second in -1 0 1 2; do
echo timestamp,gpu,gfx_activity,vcn_activity,socket_power
echo "$((now + second)),0,90,\\"['N/A', 'N/A']\\",500"; echo
done
exec sleep 600
""",
}


@pytest.mark.parametrize("tool", SMI_TOOLS)
def test_the_sampler_keeps_what_the_tools_and_proc_say(tool, tmp_path):
    program(tmp_path, tool, SMI_TOOLS[tool])
    folder, log = tmp_path / "telemetry", tmp_path / "telemetry" / f"node7.{tool}.csv"
    env = os.environ | {"PATH": f"{tmp_path}:{os.defpath}", "TZ": "Asia/Tokyo"}
    with subprocess.Popen(
        [sys.executable, sampler.__file__, folder, "node7", "0.1"], env=env
    ) as process:
        wait_until(lambda: log.exists() and log.read_text().count("500") > 3)
        if tool == "amd-smi":
            listing = log.with_suffix(".list.json")
            wait_until(lambda: listing.exists() and listing.read_text())
        [child] = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, child.is_running()) == (0, False)
    telemetry = read_telemetry(folder)
    gpus = gpu_usage(telemetry)
    host = host_usage(telemetry, gpus).iloc[0]
    assert (list(gpus.name), telemetry.warnings) == (["node7 GPU 0"], [])
    assert measure_energy(telemetry).mean_power_w == pytest.approx(500)
    assert telemetry.span.seconds < 3600  # Both clocks are in one zone.
    assert list(gpus.pci_address) == ["0000:c5:00"]
    assert host.cpu_cores == os.cpu_count()
    assert 0 < host.peak_memory_pct < 100


@pytest.mark.slow
def test_a_local_run_has_telemetry_without_omnistat(tmp_path):
    run = launched(tmp_path, until_sampled("telemetry/*.proc.jsonl"), {"interval_s": 0.05})
    telemetry = read_telemetry(run.telemetry_folder, run=run)
    assert telemetry.hosts == run.nodes
    assert host_usage(telemetry, gpu_usage(telemetry)).cpu_busy_cores[0] >= 0
    assert run_foms(run)["energy_j"] is None
