"""Turn what hooks changed into plain PyTorch lines, and into a patch where their place is clear."""

from __future__ import annotations

import ast
import difflib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from leverbook.errors import InputError
from leverbook.files import read_bytes
from leverbook.loop.measurement import HookChange
from leverbook.loop.sources import MAX_SOURCE_BYTES

_CONSTRUCTORS = {
    "DataLoader": ("DataLoader",),
    "DistributedDataParallel": ("DistributedDataParallel", "DDP"),
    "Adam": ("Adam", "AdamW"),
    "AdamW": ("AdamW",),
    "SGD": ("SGD",),
}
# The Hugging Face Trainer builds these objects itself, from its TrainingArguments.
_TRAINER_ARGUMENTS = {
    "num_workers": "dataloader_num_workers",
    "persistent_workers": "dataloader_persistent_workers",
    "prefetch_factor": "dataloader_prefetch_factor",
    "pin_memory": "dataloader_pin_memory",
    "bucket_cap_mb": "ddp_bucket_cap_mb",
}
_TRAINER_CLASSES = ("TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig", "DPOConfig")
_TRAINER_LINES = {
    "fused": 'optim="adamw_torch_fused"',
    "compile": 'torch_compile=True, torch_compile_mode="{value}"',
    "autocast": "bf16=True",
}
_AFTER_IMPORT = {
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = True",
    "gc_threshold": "import gc\ngc.set_threshold({value}, 50, 100)",
}
_BEFORE_LOOP = {
    "compile": '{model}.compile(mode="{value}")',
    "channels_last": "{model}.to(memory_format=torch.channels_last)",
}
# These need the script's author: where the lines go, and the lines.
_BY_HAND = {
    "autocast": (
        "Put the forward pass and the loss inside this block.",
        'with torch.autocast("cuda", dtype=torch.{value}):',
    ),
    "sdpa=transformers": ("Add this where the model is loaded.", 'attn_implementation="sdpa"'),
    "sdpa=need_weights": ("Add this to the call of nn.MultiheadAttention.", "need_weights=False"),
    "cudnn_attention": (
        "Put the forward pass inside this block.",
        "from torch.nn.attention import SDPBackend as B, sdpa_kernel\n"
        "order = [B.CUDNN_ATTENTION, B.FLASH_ATTENTION, B.EFFICIENT_ATTENTION, B.MATH]\n"
        "with sdpa_kernel(order, set_priority=True):",
    ),
    "no_empty_cache": ("Delete this call.", "torch.cuda.empty_cache()"),
    "gradient_compression": (
        "Add this after the model is wrapped in DistributedDataParallel.",
        "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks\n"
        "model.register_comm_hook(None, default_hooks.{value}_compress_hook)",
    ),
    "script": (
        "Do this to each submodule of the class {value}.",
        "layer = torch.jit.script(layer)",
    ),
    "tuned": (
        "Add this after the first optimizer step.",
        "torch.cuda.tunable.tuning_enable(False)",
    ),
}


@dataclass(frozen=True)
class Edit:
    """Lines for the user's script."""

    instruction: str
    code: str
    file: str | None = None
    line: int | None = None
    # The bytes of the file to replace, and their replacement. None if a person must place it.
    splice: tuple[int, int, str] | None = None


def plain_edits(changes: Iterable[HookChange], script: str | None) -> list[Edit]:
    """Return an edit for each change. `script` is the job's main file."""
    edits = (_edit(change, script) for change in changes)
    return list(dict.fromkeys(edit for edit in edits if edit))


def patch(edits: Iterable[Edit], folder: Path) -> str:
    """Return the edits that have a place as a unified diff, with paths from `folder`."""
    by_file: dict[str, list[tuple[int, int, str]]] = {}
    for edit in edits:
        if edit.file and edit.splice:
            by_file.setdefault(edit.file, []).append(edit.splice)
    diff = []
    for file, splices in by_file.items():
        old = new = read_bytes(file, MAX_SOURCE_BYTES)
        for start, end, text in sorted(splices, reverse=True):
            new = new[:start] + text.encode() + new[end:]
        name = os.path.relpath(file, folder)
        before, after = (re.findall(r"[^\n]*\n|[^\n]+", data.decode()) for data in (old, new))
        # The tab ends a name that has spaces in it.
        for line in difflib.unified_diff(before, after, f"a/{name}\t", f"b/{name}\t"):
            diff.append(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")
    return "".join(diff)


def _edit(change: HookChange, script: str | None) -> Edit | None:
    name, value, file = change.name, change.value, change.file or script
    source = _Source.read(file)
    if change.subject == "Trainer" and name in (*_TRAINER_ARGUMENTS, *_TRAINER_LINES):
        calls = source.calls(_TRAINER_CLASSES) if source else []
        line = calls[0].lineno if calls else change.line
        instruction = "Give the Trainer's TrainingArguments this."
        if name in _TRAINER_LINES:
            return Edit(instruction, _TRAINER_LINES[name].format(value=value), file, line)
        edit = Edit(instruction, f"{_TRAINER_ARGUMENTS[name]}={value}", file, line)
        return source.with_argument(edit, calls) if source else edit
    if by_hand := _BY_HAND.get(name) or _BY_HAND.get(f"{name}={value}"):
        instruction, code = (text.format(value=value) for text in by_hand)
        return Edit(instruction, code, file, change.line)
    if name in _AFTER_IMPORT:
        edit = Edit("Add this after the imports.", _AFTER_IMPORT[name].format(value=value), file)
        return source.after_imports(edit) if source else edit
    if name in _BEFORE_LOOP:
        is_named = change.subject.isidentifier() and change.subject != "Trainer"
        code = _BEFORE_LOOP[name].format(model=change.subject if is_named else "model", value=value)
        edit = Edit("Add this before the training loop.", code, file, change.line)
        return source.before_loop(edit, change.subject) if source and is_named else edit
    if change.subject in (*_CONSTRUCTORS, "Trainer"):
        subject = "optimizer" if name in ("fused", "foreach") else change.subject
        edit = Edit(f"Give the {subject} this argument.", f"{name}={value}", file, change.line)
        calls = source.calls(_CONSTRUCTORS.get(change.subject, ()), change.line) if source else []
        return source.with_argument(edit, calls) if source else edit
    return None


def _imports_torch(statements: list[ast.stmt]) -> bool:
    names = (name for one in statements if isinstance(one, ast.Import) for name in one.names)
    return any(name.name.partition(".")[0] == "torch" and not name.asname for name in names)


class _Source:
    """A Python file. Positions are in bytes, as the syntax tree's are."""

    def __init__(self, data: bytes) -> None:
        self._tree = ast.parse(data.decode().removeprefix("\ufeff"))
        self._lines = data.splitlines(keepends=True)
        self._newline = "\r\n" if b"\r\n" in data else "\n"
        self._mark_bytes = 3 * data.startswith("\ufeff".encode())

    @classmethod
    def read(cls, file: str | None) -> _Source | None:
        try:
            return cls(read_bytes(file, MAX_SOURCE_BYTES)) if file else None
        except (InputError, SyntaxError, ValueError, RecursionError):
            return None

    def calls(self, names: tuple[str, ...], line: int | None = None) -> list[ast.Call]:
        return [
            node
            for node in ast.walk(self._tree)
            if isinstance(node, ast.Call)
            and getattr(node.func, "attr", getattr(node.func, "id", None)) in names
            and (line is None or node.lineno <= line <= (node.end_lineno or 0))
        ]

    def with_argument(self, edit: Edit, calls: list[ast.Call]) -> Edit:
        """Set the argument, if there is one such call and it plainly has it or lacks it."""
        if len(calls) != 1:
            return edit
        call, (name, _, value) = calls[0], edit.code.partition("=")
        edit = replace(edit, line=call.lineno)
        for keyword in call.keywords:
            if keyword.arg == name:
                return replace(edit, splice=(*self._span(keyword.value), value))
        arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        # A DataLoader's sixth positional argument is its workers.
        is_hidden = len(call.args) > 5 or any(
            isinstance(one, ast.Starred | ast.GeneratorExp) or getattr(one, "arg", "") is None
            for one in arguments
        )
        if is_hidden or not arguments:
            return edit
        last = max(arguments, key=self._span)
        end, close = self._span(last)[1], self._span(call)[1] - 1
        if b")" in b"".join(self._lines)[end:close]:
            return edit
        has_own_line = not self._lines[last.lineno - 1][: last.col_offset].strip()
        gap = self._newline + self._indent(last) if has_own_line else " "
        return replace(edit, splice=(end, end, f",{gap}{edit.code}"))

    def after_imports(self, edit: Edit) -> Edit:
        """Put the code after the block of imports that brings in torch."""
        blocks = groupby(self._tree.body, lambda one: isinstance(one, ast.Import | ast.ImportFrom))
        imports = next(filter(_imports_torch, (list(block) for _, block in blocks)), None)
        if not imports:
            return edit
        line = imports[-1].end_lineno or 0
        at = self._offset(line + 1, 0)
        text = "".join(f"{code}{self._newline}" for code in edit.code.splitlines())
        return replace(edit, line=line + 1, splice=(at, at, text))

    def before_loop(self, edit: Edit, model: str) -> Edit:
        """Put the code before the outermost loop around the line, if that leaves the model be."""
        loop = next(self._loops_around(self._tree, edit.line or 0), None)
        names = (node for node in ast.walk(loop or ast.Pass()) if isinstance(node, ast.Name))
        is_rebound = any(node.id == model and isinstance(node.ctx, ast.Store) for node in names)
        if (
            not loop
            or is_rebound
            or ("torch." in edit.code and not _imports_torch(self._tree.body))
        ):
            return edit
        at = self._offset(loop.lineno, 0)
        text = f"{self._indent(loop)}{edit.code}{self._newline}"
        return replace(edit, line=loop.lineno, splice=(at, at, text))

    def _loops_around(self, parent: ast.AST, line: int) -> Iterator[ast.For | ast.While]:
        scopes = [
            node
            for node in ast.walk(parent)
            if isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        for node in ast.walk(scopes[-1] if scopes else parent):
            if isinstance(node, ast.For | ast.While) and node.lineno < line <= (
                node.end_lineno or 0
            ):
                yield node

    def _indent(self, node: ast.stmt | ast.expr | ast.keyword) -> str:
        return self._lines[node.lineno - 1][: node.col_offset].decode()

    def _span(self, node: ast.expr | ast.keyword) -> tuple[int, int]:
        start = self._offset(node.lineno, node.col_offset)
        return start, self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def _offset(self, line: int, column: int) -> int:
        return (sum(map(len, self._lines[: line - 1])) or self._mark_bytes) + column
