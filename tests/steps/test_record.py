"""`leverbook.record()`, in a notebook's cell."""

import json

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow
CELLS = [
    """
import gc, sys, time, torch, leverbook

def slowly(rows):
    time.sleep(0.2)
    return torch.stack(rows)

model = torch.nn.Linear(3, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
loader = torch.utils.data.DataLoader(torch.randn(80, 3), 4, collate_fn=slowly)

def train():
    ends = []
    for batch in loader:
        model(batch).square().mean().backward()
        optimizer.step()
        ends.append(time.time())
    return ends

def state():
    calls = torch.nn.Module.__call__, type(model).__call__, type(optimizer).step, optimizer.step
    ours = [one for one in [*gc.callbacks, *sys.meta_path] if 'leverbook' in repr(one)]
    return [*calls, torch.autograd.backward, *ours]

before = state()
""",
    "with leverbook.record('first') as first:\n    ends = train()",
    "first",
    """
assert state() == before
assert abs(first.foms['samples_per_s'] * (ends[-1] - ends[8]) / 44 - 1) < 0.05
assert (first.folder / 'report.html').exists()
""",
    """
try:
    with leverbook.record('second', warmup_steps=1, profile=False) as second:
        for _ in range(5):
            model(torch.ones(2, 3)).sum().backward()
            optimizer.step()
        with leverbook.record():
            pass
except leverbook.InputError as error:
    assert 'recording already' in str(error)
assert state() == before
assert round(second.foms['samples_per_s'] * second.foms['step_time_s']) == 2
""",
]


def test_a_cell_is_timed_analyzed_and_shown_and_pytorch_is_left_as_it_was(tmp_path):
    pytest.importorskip("torch")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in CELLS])
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = notebook.cells[2].outputs[0].data["text/html"]
    assert "samples/s" in shown
    assert 'href="first/report.html"' in shown
    result = json.loads((tmp_path / "first/result.json").read_text())
    assert (result["stage"], result["diagnosis"]) == ("run", "dataloader")
    assert result["phases_ms"]["loader"] >= 200
    assert json.loads((tmp_path / "second/manifest.json").read_text())["state"] == "FAILED"
