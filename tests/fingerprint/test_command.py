import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from support import LEVERBOOK, leverbook, read_result
from support.bmc import PASSWORD, USER, running_bmc, vendor_pages
from support.nodes import TUNED_KERNEL, sysfs, write_root

pytestmark = pytest.mark.slow


@pytest.fixture
def bmc(data, tmp_path):
    with running_bmc(tmp_path / "bmc", vendor_pages(data, "dell")) as bmc:
        root = write_root(tmp_path / "root", sysfs(data, "cpu_epyc7451_2s") | TUNED_KERNEL)
        # Without clock readings the audit loads no core, which saves seconds.
        for path in root.rglob("scaling_cur_freq"):
            path.unlink()
        bmc.env["LEVERBOOK_SYSROOT"] = str(root)
        bmc.audit = ["fingerprint", "--audit", "--bmc-host", bmc.address, "--ca-cert", bmc.ca_cert]
        yield bmc


def assert_nowhere(secrets, folder, done):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 5
    everything = "".join(path.read_text("latin-1") for path in files) + done.stdout + done.stderr
    assert not [secret for secret in secrets if secret in everything]


@pytest.mark.long
def test_recording_this_machine_exits_0(tmp_path):
    done = leverbook("fingerprint", "--out", tmp_path, env={"PYTORCH_ROCM_ARCH": "gfx803"})
    assert done.returncode == 0, done.stderr
    result = read_result(tmp_path)
    (node,) = result["nodes"]
    assert (node["host"], node["kernel"]) == (os.uname().nodename, os.uname().release)
    assert node["gpu_arch"] != "gfx803"
    assert result["audit"] is result["exclude"] is None and result["warnings"] == []
    assert "Platform of this machine" in (tmp_path / "report.html").read_text()


@pytest.mark.long
def test_an_audit_with_a_login_keeps_the_password_out_of_everything(bmc, tmp_path):
    command_lines = []

    def read_command_lines():
        for child in psutil.Process().children(recursive=True):
            # An earlier test's child may have ended without being waited for.
            with suppress(psutil.NoSuchProcess):
                command_lines.append(" ".join(child.cmdline()))

    bmc.on_login = read_command_lines
    out = tmp_path / "out"
    env = bmc.env | {"BMC_PASSWORD": PASSWORD}
    done = leverbook(*bmc.audit, "--bmc-user", USER, "--out", out, env=env)
    result = read_result(out)
    assert done.returncode == result["exit_code"] == 1
    wrong = {row["knob"]: row["bios_value"] for row in result["audit"] if row["verdict"] == "fail"}
    assert wrong == {"power_profile": "PerfPerWattOptimizedOs", "apbdis": "Disabled"}
    assert "2 settings should change" in result["summary"]
    assert_nowhere([PASSWORD, "SHA256SystemPassword"], out, done)
    assert any("--bmc-user" in line for line in command_lines)
    assert PASSWORD not in " ".join(command_lines)


@pytest.mark.long
def test_an_account_left_enabled_is_exit_3(bmc, tmp_path):
    bmc.change(refuse=["user disable"])
    out = tmp_path / "out"
    done = leverbook(*bmc.audit, "--allow-account-creation", "--out", out, env=bmc.env)
    assert done.returncode == read_result(out)["exit_code"] == 3
    assert "ipmitool user disable 4" in done.stdout
    assert "ipmitool user disable 4" in (out / "report.html").read_text()
    assert_nowhere(bmc.state["passwords"], out, done)


@pytest.mark.parametrize("victim", ["command", "kernel"])
@pytest.mark.long_after_first
def test_the_account_is_revoked_when_the_audit_is_killed(bmc, tmp_path, victim):
    command = [*LEVERBOOK, *bmc.audit, "--allow-account-creation", "--out", tmp_path / "out"]
    with subprocess.Popen(command, env=os.environ | bmc.env, stderr=subprocess.DEVNULL) as audit:

        def kill():
            if victim == "command":
                audit.terminate()
            else:
                psutil.Process(audit.pid).children()[0].send_signal(signal.SIGKILL)

        bmc.on_login = kill
    assert audit.returncode == (1 if victim == "command" else 4)
    assert "user enable 4" in bmc.state["calls"]
    assert not bmc.state["users"]["4"]["enabled"]


def test_credentials_in_an_address_are_refused_before_they_are_saved(tmp_path):
    address = f"root:{PASSWORD}@127.0.0.1"
    done = leverbook("fingerprint", "--audit", "--bmc-host", address, "--out", tmp_path)
    assert done.returncode == 2 and PASSWORD not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_prolog_takes_the_sites_limits(tmp_path):
    (tmp_path / "site.yaml").write_text("health: {min_memory_gb: 200}")
    arguments = ["fingerprint", "--site", "site.yaml", "--write-prolog", "prolog"]
    done = leverbook(*arguments, cwd=tmp_path)
    assert done.returncode == 2 and "did you mean 'min_memory_gb_per_s'" in done.stderr
    (tmp_path / "site.yaml").write_text("health: {min_memory_gb_per_s: 200}")
    assert leverbook(*arguments, cwd=tmp_path).returncode == 0
    assert b"--min-memory-gb-per-s=200" in (tmp_path / "prolog").read_bytes()
