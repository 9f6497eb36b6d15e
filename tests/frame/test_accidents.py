"""A full disk, a read-only mount and a file-size limit, for real."""

import os
import shlex
import subprocess

import pytest

from support import LEVERBOOK, read_result

pytestmark = pytest.mark.slow

FULL = "mount -t tmpfs -o size=4k none disk && head -c 4096 /dev/zero > disk/filler"
READ_ONLY = "mount -t tmpfs -o ro none disk"


def after(accident, arguments, folder, **env):
    (folder / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*private, READ_ONLY], cwd=folder, capture_output=True).returncode:
        pytest.skip("this user may not mount in a namespace")
    script = f"{accident} && exec {shlex.join(LEVERBOOK)} {arguments}"
    ours = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "IPY", "JUPYTER"))}
    options = {"cwd": folder, "env": ours | env, "capture_output": True, "text": True}
    return subprocess.run([*private, script], **options)


@pytest.mark.parametrize("accident", [FULL, READ_ONLY], ids=["full", "read-only"])
@pytest.mark.long_after_first
def test_a_stage_needs_no_room_in_the_home_folder(tmp_path, accident):
    done = after(accident, "analyze --out out", tmp_path, HOME=str(tmp_path / "disk"))
    assert done.returncode == 0, done.stderr
    assert read_result(tmp_path / "out")["diagnosis"] == "dataloader"


@pytest.mark.parametrize(
    ("accident", "arguments", "words"),
    [
        (FULL, "history --out disk/out", "(no space left on device); free some space"),
        (READ_ONLY, "history --out disk", "(read-only file system); choose an --out"),
        (READ_ONLY, "init disk", "disk: cannot be written (read-only file system)"),
        ("ulimit -f 8", "history --out out", "raise the file-size limit"),
    ],
    ids=["full", "read-only", "init", "limit"],
)
def test_results_that_cannot_be_written_get_a_sentence(tmp_path, accident, arguments, words):
    done = after(accident, arguments, tmp_path, HOME=str(tmp_path))
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert words in done.stderr
