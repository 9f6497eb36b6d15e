"""Synthetic telemetry with faults planted in it, and real servers on loopback to hold it."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import pytest

from leverbook import diagnosis, recheck, traces
from leverbook.files import plain
from leverbook.telemetry import gpu_usage, host_usage, measure_counters, read_telemetry
from leverbook.telemetry.synthetic import Exported, SyntheticJob, json_lines

START_S = SyntheticJob.start_s


def job(**levels):
    return list(SyntheticJob(**levels).series())


def matches(series, name=None, /, **labels):
    return (name or "") in series.labels["__name__"] and labels.items() <= series.labels.items()


def changed(samples, change, name=None, /, **labels):
    """Replace the values of the matching series by `change(seconds since the start, values)`."""

    def edit(series):
        values = change(series.times_s - START_S, series.values)
        return series._replace(values=np.broadcast_to(values, series.values.shape).astype(float))

    assert any(matches(series, name, **labels) for series in samples)
    return [edit(series) if matches(series, name, **labels) else series for series in samples]


def without(samples, name=None, /, **labels):
    return [series for series in samples if not matches(series, name, **labels)]


def silenced(samples, start_s, end_s, **labels):
    """Remove the matching series' samples between two moments."""

    def cut(series):
        kept = (series.times_s <= START_S + start_s) | (series.times_s >= START_S + end_s)
        return Exported(series.labels, series.times_s[kept], series.values[kept])

    return [cut(series) if matches(series, **labels) else series for series in samples]


def two_jobs():
    """Job 4242 at 600 W, then job 4243 at 200 W on one of its nodes, with no pause."""
    return job() + job(job="4243", hosts=["node02"], start_s=START_S + 121, power_w=200.0)


def export(folder, samples, name="export.jsonl"):
    (folder / name).write_bytes(b"".join(json_lines(samples)))
    return folder / name


def load(folder, samples, job=None, **options):
    return read_telemetry(export(folder, samples), job, **options)


def claims_of(telemetry, recording=None):
    gpus = gpu_usage(telemetry)
    tables = gpus, host_usage(telemetry, gpus)
    return diagnosis.telemetry_claims(
        *tables, diagnosis.TelemetryLimits(), recording or traces.Recording()
    )


def read_again(telemetry):
    basis = diagnosis.telemetry_basis(telemetry, measure_counters(telemetry).mode)
    return recheck.SecondReading(plain(basis))


def judged(telemetry):
    again = read_again(telemetry)
    return [recheck.judge_telemetry(plain(c.record()), again, 0.02) for c in claims_of(telemetry)]


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextmanager
def _serving(command, address, ready_path):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client:
            for _ in range(1200):
                assert process.poll() is None, command
                with suppress(httpx.TransportError):
                    if client.get(ready_path).is_success:
                        break
                time.sleep(0.05)
            yield client
    finally:
        process.terminate()
        process.wait()


@contextmanager
def victoria_metrics(folder, samples=()):
    """Yield the address of a VictoriaMetrics that keeps `samples` in `folder`."""
    needs("victoria-metrics")
    address = free_address()
    command = ["victoria-metrics", f"-storageDataPath={folder}", f"-httpListenAddr={address}"]
    with _serving([*command, "-retentionPeriod=100y"], address, "/health") as client:
        client.post("/api/v1/import", content=b"".join(json_lines(samples))).raise_for_status()
        # An import returns before its rows can be found.
        wanted = sum(len(series.values) for series in samples)
        for _ in range(200):
            client.get("/internal/force_flush")
            stored = client.get("/api/v1/export", params={"match[]": '{__name__!=""}'}).text
            if sum(len(json.loads(line)["values"]) for line in stored.splitlines()) == wanted:
                break
            time.sleep(0.1)
        yield f"http://{address}"


def exposition(series):
    labels = dict(series.labels)
    name = labels.pop("__name__")
    text = ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items())
    pairs = zip(series.values.tolist(), series.times_s.tolist(), strict=True)
    return "".join(f"{name}{{{text}}} {value!r} {time_s:.3f}\n" for value, time_s in pairs)


@contextmanager
def prometheus(folder, samples, *flags):
    """Yield the address of a Prometheus that was backfilled with `samples`."""
    needs("prometheus")
    needs("promtool")
    text, config, data = folder / "samples.prom", folder / "prometheus.yml", folder / "data"
    text.write_text("".join(map(exposition, samples)) + "# EOF\n")
    config.write_text("scrape_configs: []\n")
    backfill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", text, data]
    subprocess.run(backfill, check=True, capture_output=True)
    address = free_address()
    command = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={data}", *flags]
    command += [f"--web.listen-address={address}", "--storage.tsdb.retention.time=100y"]
    with _serving(command, address, "/-/ready"):
        yield f"http://{address}"
