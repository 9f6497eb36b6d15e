import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support import ROOT, read_result


@pytest.mark.slow
def test_wheel_works_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert not [n for n in archive.namelist() if "outputs/" in n or "checkpoints" in n]
        assert "leverbook.pth" in archive.namelist()
        archive.extractall(tmp_path / "site")
    # The wheel first, then our dependencies; the checkout is reached only through a .pth file.
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert python("-c", "from leverbook.files import shipped; print(shipped())").startswith(
        str(tmp_path)
    )
    python("-m", "leverbook", "init", "mine")
    assert {path.name for path in (ROOT / "notebooks").glob("*.ipynb")} == {
        path.name for path in (tmp_path / "mine" / "notebooks").iterdir()
    }
    python("-m", "leverbook", "analyze", "--out", "out")
    assert read_result(tmp_path / "out")["diagnosis"] == "dataloader"
    assert "vegaEmbed" in (tmp_path / "out" / "report.html").read_text()
