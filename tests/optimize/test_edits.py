"""What a hook changed, as lines for the script and as a patch."""

import shutil
import subprocess

import pytest

from leverbook.loop.edits import patch, plain_edits
from leverbook.loop.measurement import HookChange

WORKERS = ("num_workers", "4", "DataLoader")
LOOP = "import torch\nnet = N()\nfor epoch in e:\n    for x in data:\n        net(x)\n"


def edits_of(folder, text, *changes):
    script = folder / "my train.py"
    script.write_bytes(text.encode())
    found = [HookChange(*change[:3], str(script), change[3]) for change in changes]
    return script, plain_edits(found, str(script))


@pytest.mark.skipif(not shutil.which("patch"), reason="patch is not on PATH")
@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        ("a = DataLoader(d)", [(*WORKERS, 1)], "a = DataLoader(d, num_workers=4)"),
        (
            "é = u.DataLoader(d, num_workers=args.n)  # µ\n",
            [(*WORKERS, 1), ("prefetch_factor", "4", "DataLoader", 1)],
            "é = u.DataLoader(d, num_workers=4, prefetch_factor=4)  # µ\n",
        ),
        (
            "\ufeffa = DataLoader(\r\n    d,\r\n    8,\r\n)\r\n",
            [(*WORKERS, 2)],
            "\ufeffa = DataLoader(\r\n    d,\r\n    8,\r\n    num_workers=4,\r\n)\r\n",
        ),
        (
            "a = TrainingArguments('out')\nTrainer(m, a).train()\n",
            [("num_workers", "4", "Trainer", 2)],
            "a = TrainingArguments('out', dataloader_num_workers=4)\nTrainer(m, a).train()\n",
        ),
        (
            "o = torch.optim.AdamW(m.parameters())\n",
            [("fused", "True", "Adam", 1), ("fused", "True", "AdamW", 1)],
            "o = torch.optim.AdamW(m.parameters(), fused=True)\n",
        ),
        (
            LOOP,
            [("compile", "default", "net", 5)],
            LOOP.replace("for epoch", 'net.compile(mode="default")\nfor epoch'),
        ),
        (
            "import torch\ntrain()\nimport late\n",
            [("cudnn_benchmark", "True", "", None)],
            "import torch\ntorch.backends.cudnn.benchmark = True\ntrain()\nimport late\n",
        ),
    ],
)
def test_the_patch_applies_and_changes_nothing_else(tmp_path, before, changes, after):
    script, edits = edits_of(tmp_path, before, *changes)
    diff = patch(edits, tmp_path).encode()
    assert script.read_bytes() == before.encode()
    subprocess.run(["patch", "-p1", "--binary"], input=diff, cwd=tmp_path, check=True)
    assert script.read_bytes() == after.encode()


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("a = DataLoader(d, **options)", (*WORKERS, 1)),
        ("a = DataLoader(d, 8, True, None, None, 0)", (*WORKERS, 1)),
        ("a, b = DataLoader(d), DataLoader(e)", (*WORKERS, 1)),
        ("a = make_loader(d)", (*WORKERS, 1)),
        ("a = DataLoader(d", (*WORKERS, 1)),
        ("Trainer(m, parser.parse()).train()", ("num_workers", "4", "Trainer", 1)),
        ("for net in nets:\n    net(x)", ("compile", "default", "net", 2)),
        (LOOP, ("autocast", "bfloat16", "net", 5)),
    ],
)
def test_where_the_place_is_in_doubt_there_is_a_line_and_no_patch(tmp_path, text, change):
    script, (edit,) = edits_of(tmp_path, text, change)
    assert (edit.file, edit.line, patch([edit], tmp_path)) == (str(script), change[3], "")
    assert change[1] in edit.code
