import json
import os
import signal
import subprocess

import nbformat
import pytest

from leverbook import InputError
from leverbook.cli import command_names
from leverbook.commands.common import StageOptions
from leverbook.reports import check_parameters
from leverbook.stage.folder import stage_folder
from support import LEVERBOOK, ROOT, leverbook
from support.stages import stage_names

DECLARED = "out: str = None\njob: str = None\nfast: bool = True\nnodes: list[int] = [1]"
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def checked(**injected):
    cell = "# Parameters\n" + "".join(f"{name} = {value!r}\n" for name, value in injected.items())
    namespace = {"In": ["", DECLARED, cell], "out": None, "job": None, "fast": True, "nodes": [1]}
    check_parameters(namespace := namespace | injected)
    return namespace


def test_papermills_habits_are_mended_or_refused():
    assert checked(fast="false")["fast"] is False
    assert [checked(nodes=given)["nodes"] for given in ("1,2", "[1, 2]", 4)] == [
        [1, 2],
        [1, 2],
        [4],
    ]
    with pytest.raises(InputError, match=r"'job' must be text, not 123456.*-r"):
        checked(job=123456)
    with pytest.raises(InputError, match="unknown parameter 'node'; did you mean 'nodes'"):
        checked(node=2)
    with pytest.raises(InputError, match="'fast' must be true or false"):
        checked(fast="maybe")


def edited_notebook(folder, *cells):
    """Stand a small notebook in for compare.ipynb."""
    parameters = nbformat.v4.new_code_cell(f"before: str = None\nafter: str = None\n{DECLARED}")
    parameters.metadata["tags"] = ["parameters"]
    notebook = nbformat.v4.new_notebook(cells=[parameters, *map(nbformat.v4.new_code_cell, cells)])
    notebook.metadata["kernelspec"] = {
        "name": "someones-own",
        "language": "python",
        "display_name": "x",
    }
    nbformat.write(notebook, folder / "compare.ipynb")
    return ["compare", "a", "b", "--notebooks", str(folder), "--out", str(folder / "out")]


def test_flags_beat_set_which_beats_files(tmp_path):
    edited_notebook(tmp_path)
    (tmp_path / "p.yaml").write_text("job: 12345_6\nfast: no\nnodes: [1]\nbefore: file")
    options = StageOptions(
        None, (str(tmp_path / "p.yaml"),), ("nodes=2,4", "before=set"), str(tmp_path)
    )
    expected = {"job": "12345_6", "fast": False, "nodes": [2, 4], "before": "flag"}
    assert options.parameters("compare", before="flag", after=None) == expected


@pytest.mark.slow
def test_our_fault_is_exit_4_with_a_traceback_and_the_notebook(tmp_path):
    done = leverbook(*edited_notebook(tmp_path, "1 / 0"))
    assert done.returncode == 4
    assert "ZeroDivisionError" in done.stderr
    assert (tmp_path / "out" / "compare.ipynb").exists()


@pytest.mark.slow
def test_sigterm_reaches_the_notebooks_cleanup(tmp_path):
    cell = """import pathlib, sys, time
try:
    print("waiting", file=sys.stderr, flush=True)
    time.sleep(500)
finally:
    time.sleep(1)
    pathlib.Path(out, "cleaned").touch()"""
    command = [*LEVERBOOK, *edited_notebook(tmp_path, cell)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "waiting\n"
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 1
    assert (tmp_path / "out" / "cleaned").exists()


@pytest.mark.slow
def test_sigterm_to_the_kernel_as_well_is_an_interrupt_and_no_fault(tmp_path):
    cell = "import os, sys, time\nprint(os.getpid(), file=sys.stderr, flush=True)\ntime.sleep(500)"
    command = [*LEVERBOOK, *edited_notebook(tmp_path, cell)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        os.kill(int(process.stderr.readline()), signal.SIGTERM)
        process.send_signal(signal.SIGTERM)
        said = process.stderr.read()
    assert (process.returncode, said.strip()) == (1, "leverbook: interrupted.")


def test_another_stages_folder_is_not_overwritten(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 1, "stage": "launch"}')
    with pytest.raises(InputError, match="already holds the result of 'launch'"):
        stage_folder("analyze", tmp_path)


def test_help_lists_every_command():
    done = leverbook("--help")
    assert all(f"\n  {name} " in done.stdout for name in command_names())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_committed_clean_and_checks_its_parameters(path):
    cells = [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    assert cells[0]["metadata"]["tags"] == ["parameters"]
    assert "check_parameters(globals())" in "".join(cells[1]["source"])


@pytest.mark.parametrize("stage", stage_names())
def test_example_parameters_are_accepted(stage):
    options = StageOptions(None, (str(ROOT / "parameters" / f"{stage}.yaml"),), (), None)
    assert options.parameters("iter" if stage == "optimize" else stage)
