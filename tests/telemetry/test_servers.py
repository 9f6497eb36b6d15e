"""Real Prometheus and VictoriaMetrics, a database folder, and a server that misbehaves."""

import hashlib
import json
import shutil
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pandas as pd
import psutil
import pytest

from leverbook import InputError
from leverbook.telemetry import measure_energy, read_telemetry
from leverbook.telemetry.sources import promql
from support import leverbook
from support.telemetry import START_S, job, load, prometheus, two_jobs, victoria_metrics

pytestmark = pytest.mark.slow

ODD_JOB = 'a"b.*\\{x}'
TOKEN = "not-a-real-token"


def with_a_new_job_step(samples):
    """Give rmsjob_info a second series, which breaks a plain join, and instances a port."""
    for series in samples:
        series = series._replace(
            labels=series.labels | {"instance": series.labels["instance"] + ":8001"}
        )
        if series.labels["__name__"] != "rmsjob_info":
            yield series
            continue
        for step, rows in {"-1": slice(50), "0": slice(50, None)}.items():
            labels = series.labels | {"jobstep": step}
            yield type(series)(labels, series.times_s[rows], series.values[rows])


@pytest.fixture(scope="module")
def samples():
    long = job(job="long", hosts=["node020"], gpus=1, seconds=9000, interval_s=30)
    odd = job(job=ODD_JOB, hosts=["node09"], gpus=1, seconds=10)
    return list(with_a_new_job_step(two_jobs() + long + odd))


@pytest.fixture(scope="module")
def database(tmp_path_factory, samples):
    folder = tmp_path_factory.mktemp("database")
    with victoria_metrics(folder, samples):
        pass
    return folder


@pytest.fixture(scope="module", params=["prometheus", "victoria-metrics"])
def url(request, tmp_path_factory, samples):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "prometheus":
        # Too few for the whole job, so the range has to be split.
        server = prometheus(folder, samples, "--query.max-samples=12000")
    else:
        server = victoria_metrics(folder, samples)
    with server as address:
        yield address


def tidy(telemetry):
    table = telemetry.table().astype(dict.fromkeys(["host", "gpu", "metric", "part"], str))
    return table.sort_values(["host", "gpu", "metric", "part", "time"], ignore_index=True)


def assert_same_samples(got, expected):
    # VictoriaMetrics keeps about twelve digits.
    pd.testing.assert_frame_equal(tidy(got), tidy(expected), rtol=1e-11)


@pytest.mark.parametrize("name", ["4242", "4243", "long", ODD_JOB])
def test_a_server_gives_what_the_export_of_its_samples_gives(url, samples, name, tmp_path):
    assert_same_samples(read_telemetry(url, name), load(tmp_path, samples, name))


def test_what_a_server_gave_is_kept_and_leaves_out_the_next_job(url, tmp_path):
    fetched = read_telemetry(f"{url}/api/v1/", "4242", keep_in=tmp_path)
    assert measure_energy(fetched).energy_j == pytest.approx(8 * 600 * 120)
    assert_same_samples(read_telemetry(fetched.path, "4242"), fetched)


def test_a_window_picks_the_job_that_ran_in_it(url):
    assert read_telemetry(url, window=[START_S + 4000, START_S + 5000]).job == "long"


@pytest.mark.parametrize("name", [None, "424", ".*"])
def test_a_server_lists_its_jobs_unless_one_is_named_exactly(url, name):
    with pytest.raises(InputError, match=r"4243.*--job"):
        read_telemetry(url, name)


def test_a_server_without_job_labels_gives_all_it_has(tmp_path):
    samples = [s for s in job(seconds=20) if "jobid" not in s.labels]
    with victoria_metrics(tmp_path / "database", samples) as address:
        assert_same_samples(read_telemetry(address), load(tmp_path, samples))


@pytest.mark.parametrize("server", [prometheus, victoria_metrics])
def test_a_job_that_ended_a_moment_ago_is_whole(server, tmp_path):
    samples = job(seconds=10, start_s=round(time.time()) - 11, noise=0.1)
    (tmp_path / "server").mkdir()
    with server(tmp_path / "server", samples) as address:
        assert_same_samples(read_telemetry(address, "4242"), load(tmp_path, samples))


def contents(folder):
    return {
        path: path.is_file()
        and (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns)
        for path in folder.rglob("*")
    }


def test_a_database_is_read_from_a_copy_and_only_our_server_stops(database, samples, tmp_path):
    before = contents(database)
    with victoria_metrics(tmp_path / "other") as other:
        running = set(psutil.Process().children())
        got = read_telemetry(database, "4242")
        assert set(psutil.Process().children()) == running
        assert httpx.get(f"{other}/health", trust_env=False).is_success
    assert contents(database) == before
    assert_same_samples(got, load(tmp_path, samples, "4242"))


def test_a_server_too_old_for_the_database_is_named(database, tmp_path, monkeypatch):
    newer = shutil.copytree(database, tmp_path / "newer")
    next(newer.glob("data/small/2*")).joinpath("parts.json").write_text('{"Small":[],"Big":[]}')
    program = tmp_path / "victoria-metrics"
    program.write_text("#!/bin/sh\necho victoria-metrics-20221110-tags-v1.79.5-0-g8d7a9b1\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"newer: was written by .* 1\.90 or later.*too old"):
        read_telemetry(newer)
    program.unlink()
    with pytest.raises(InputError, match="victoria-metrics is not on PATH"):
        read_telemetry(newer)


def test_a_damaged_database_is_refused_in_the_servers_words(database, tmp_path):
    damaged = shutil.copytree(database, tmp_path / "damaged")
    for path in damaged.rglob("metaindex.bin"):
        path.write_bytes(b"rubbish")
    with pytest.raises(InputError, match=r"damaged: .* could not open it \(.+\)"):
        read_telemetry(damaged)


@contextmanager
def gateway(answer):
    """Serve `answer(request)`, which gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self)
            self.send_response(status)
            self.send_header("Location", "/prometheus/api/v1/query")
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(promql, "FIRST_RETRY_S", 0.001)
    monkeypatch.setenv("LEVERBOOK_TELEMETRY_TOKEN", TOKEN)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A real server behind a gateway that wants a token and fails every third request."""
    requests = []
    with (
        victoria_metrics(tmp_path_factory.mktemp("guarded"), job(seconds=30)) as real,
        httpx.Client(base_url=real, trust_env=False) as client,
    ):

        def answer(request):
            requests.append(request.path)
            if request.headers["Authorization"] != f"Bearer {TOKEN}":
                return 401, b""
            if len(requests) % 3 == 0:
                return 502, b"Bad gateway"
            response = client.get(request.path)
            return response.status_code, response.content

        with gateway(answer) as address:
            yield address


def test_failures_are_retried_and_the_token_reaches_no_file(guarded, tmp_path):
    env = {"LEVERBOOK_TELEMETRY_TOKEN": TOKEN}
    done = leverbook("analyze", "--telemetry", guarded, "--out", tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["foms"]["energy_j"] == pytest.approx(8 * 600 * 30)
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN.encode() not in saved + (done.stdout + done.stderr).encode()


def test_a_long_query_is_posted_and_a_partial_answer_is_pointed_out(guarded, impatient):
    def answer(request):
        if len(request.path) > 1000:
            return 414, b""
        form = request.rfile.read(int(request.headers["Content-Length"] or 0)).decode()
        response = client.get(f"{request.path}?{form}" if form else request.path)
        if not response.is_success:
            return response.status_code, b""
        return 200, json.dumps(response.json() | {"warnings": ["a store is down"]}).encode()

    login = {"Authorization": f"Bearer {TOKEN}"}
    with (
        httpx.Client(base_url=guarded, headers=login, trust_env=False) as client,
        gateway(answer) as address,
    ):
        telemetry = read_telemetry(address, "4242")
    assert measure_energy(telemetry).energy_j == pytest.approx(8 * 600 * 30)
    assert "may have left samples out (a store is down)" in telemetry.warnings[0]


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (302, b"", "redirects to /prometheus;"),
        (200, b'{"status": "success", "data": []}', "not answer as Prometheus"),
    ],
)
def test_an_answer_outside_the_api_is_refused(status, body, message):
    with gateway(lambda _: (status, body)) as address, pytest.raises(InputError, match=message):
        read_telemetry(address, "1")


def test_a_missing_token_names_its_variable(guarded):
    with pytest.raises(InputError, match="LEVERBOOK_TELEMETRY_TOKEN"):
        read_telemetry(guarded)


def test_a_password_in_the_address_is_refused_before_a_notebook_holds_it(guarded, tmp_path):
    address = guarded.replace("//", f"//user:{TOKEN}@")
    done = leverbook("analyze", "--telemetry", address, "--out", tmp_path)
    assert done.returncode == 2
    assert TOKEN not in done.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("status", "message"),
    [(500, "no answer in 3 attempts"), (404, "HTTP 404"), (200, "not answer as Prometheus")],
)
def test_a_servers_error_is_shown_without_the_token(impatient, status, message):
    with (
        gateway(lambda request: (status, request.headers["Authorization"].encode())) as address,
        pytest.raises(InputError, match=message) as raised,
    ):
        read_telemetry(address, "1")
    assert "Bearer ***" in str(raised.value)


def test_a_silent_server_times_out(impatient, monkeypatch):
    monkeypatch.setattr(promql, "TIMEOUT_S", 0.05)
    with (
        gateway(lambda _: (time.sleep(0.5), (200, b""))[1]) as address,
        pytest.raises(InputError, match="no answer in 3 attempts"),
    ):
        read_telemetry(address, "1")
