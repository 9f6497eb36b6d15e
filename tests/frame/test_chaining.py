"""One notebook runs another in its own kernel, and each door leaves the same folder."""

import json
import subprocess
import sys

import nbformat
import pytest

from leverbook.stage import Provenance
from support import leverbook, read_result

pytestmark = pytest.mark.slow

START = """from leverbook.reports import Stage, check_parameters, headline, say
check_parameters(globals())
stage = Stage("compare", out)"""
FIRST = [
    "before: str = None\nafter: str = None\nout: str = None",
    START,
    "## First part",
    "import pandas as pd\nsay('said first')\nprint('printed first')\nmine = 1\n"
    "stage.save_table(before, pd.DataFrame({'a': [1]}))",
    "stage.finish('Not checked.', count=1)",
    "stage.then('second', factor=3, unknown_to_old_copies=1)\nassert mine == 1",
]
SECOND = [
    "factor: int = 1\nout: str = None",
    START.replace("compare", "other"),
    "## Second part",
    "mine = 2\nresult = stage.read_result()\nsay('said second')\n6 * 7",
    "headline('The headline')",
    "stage.finish('Checked.', count=result['count'] * factor)",
]


def save(path, sources):
    make = nbformat.v4
    cells = [make.new_markdown_cell(s) if s[0] == "#" else make.new_code_cell(s) for s in sources]
    cells[0].metadata["tags"] = ["parameters"]
    for cell in cells:
        if cell.source.startswith("headline"):
            cell.metadata["tags"] = ["headline"]
    kernel = {"name": "python3", "language": "python", "display_name": "Python"}
    nbformat.write(make.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


def test_the_command_line_and_bare_papermill_leave_the_same_folder(tmp_path):
    save(tmp_path / "compare.ipynb", FIRST)
    save(tmp_path / "second.ipynb", SECOND)
    ours, bare = tmp_path / "ours", tmp_path / "bare"
    for table in ("old", "new"):
        done = leverbook("compare", table, "b", "--notebooks", tmp_path, "--out", ours)
    assert done.stdout == f"Checked.\nReport: {ours / 'report.html'}\n", done.stderr
    papermill = [
        sys.executable,
        "-m",
        "papermill",
        tmp_path / "compare.ipynb",
        tmp_path / "x.ipynb",
    ]
    papermill += ["-p", "out", bare, "-p", "before", "new"]
    said = subprocess.run(papermill, capture_output=True, text=True).stderr
    assert f"Checked.\nReport: {bare / 'report.html'}" in said and "Not checked" not in said

    for folder in (ours, bare):
        assert (read_result(folder)["count"], read_result(folder)["stage"]) == (3, "compare")
        assert Provenance.read(folder).notebooks == ["compare", "second"]
        assert [path.name for path in (folder / "tables").iterdir()] == ["new.csv"]
        page = (folder / "report.html").read_text()
        parts = ["The headline", "said first", "printed first", "said second", "<pre>42"]
        assert [page.count(part) for part in parts] == [1] * 5
        assert sorted(parts, key=page.index) == parts
        for name in ("compare", "second"):
            nbformat.validate(json.loads((folder / f"{name}.ipynb").read_text()))
    assert sorted(p.name for p in ours.iterdir()) == sorted(p.name for p in bare.iterdir())
    assert "The headline" in (tmp_path / "x.ipynb").read_text()


def test_a_notebook_runs_another_stage_in_a_folder_of_its_own(tmp_path):
    inner = tmp_path / "inner"
    call = f"from leverbook.stage import run_stage\nrun_stage('inner', {{'out': {str(inner)!r}}})"
    save(tmp_path / "compare.ipynb", [*FIRST[:2], call + ";", "stage.finish('Outer.')"])
    save(tmp_path / "inner.ipynb", [*SECOND[:2], SECOND[4], "stage.finish('Inner.')"])
    done = leverbook("compare", "a", "b", "--notebooks", tmp_path, "--out", tmp_path / "outer")
    assert done.stdout.startswith("Outer."), done.stderr
    assert (read_result(inner)["stage"], read_result(inner)["summary"]) == ("other", "Inner.")
    assert "The headline" in (inner / "report.html").read_text()
    assert "The headline" not in (tmp_path / "outer" / "report.html").read_text()
