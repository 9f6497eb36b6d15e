"""Turn a table of runs, as people keep them, into one that the cost model can read."""

from __future__ import annotations

from dataclasses import fields

import numpy as np
import pandas as pd

from leverbook.errors import InputError
from leverbook.planning.clusters import Cluster, preset_cluster
from leverbook.planning.layouts import RECOMPUTE, SCHEDULES, V_SCHEDULES, broken_rules
from leverbook.planning.run_arrays import Runs
from leverbook.planning.shapes import MAX_LAYERS, MAX_WIDTH, Shape

COLUMNS = [
    *["layers", "hidden", "ffn", "heads", "kv_heads", "head_dim", "vocab", "mlp", "tied"],
    *["attention", "experts", "topk", "moe_ffn", "shared_ffn", "dense_layers"],
    *["gpu", "gpu_mem_gb", "gpus", "framework", "precision", "tp", "pp", "vpp", "cp", "ep", "dp"],
    *["zero", "sp", "schedule", "recompute", "kernel", "seq_len", "mbs", "gbs", "microbatches"],
]
COLUMNS += [field.name for field in fields(Shape) if field.name not in COLUMNS]
COLUMNS += ["fused_loss", "first_layers", "last_layers"]
COLUMNS += ["dispatcher", "capacity_factor", "balanced", "ep_overlap"]

_REQUIRED = ("layers", "hidden", "ffn", "heads", "gpu", "gpus", "seq_len")
_TEXT = ["mlp", "attention", "gpu", "framework", "precision", "schedule", "recompute", "kernel"]
_TEXT += ["dispatcher"]
FRACTIONAL = ("gpu_mem_gb", "capacity_factor")
_SWITCHES = ("tied", "sp", "fused_loss", "chunked", "dense_interleaved", "balanced", "ep_overlap")
_POSITIVE = [*_REQUIRED, "kv_heads", "head_dim", "vocab", "gpu_mem_gb", "mbs", "gbs", "vpp"]
_POSITIVE += ["tp", "pp", "cp", "ep", "dp", "microbatches"]
_LARGEST = dict.fromkeys(_SWITCHES, 1) | {
    "zero": 3,
    "layers": MAX_LAYERS,
}
_CHOICES = {
    "mlp": "gated|plain",
    "attention": "mha|gqa|mqa|mla",
    "precision": "bf16|fp16|fp8",
    "dispatcher": "alltoall|deepep|einsum",
    "schedule": "|".join(SCHEDULES),
    "recompute": RECOMPUTE,
    "kernel": r"(?:flash[1-3]?|fused_softmax|torch)(?:\+rms)?",
}
_LISTED = {
    "recompute": "none, selective, selective_op, norm+act, full, full:N",
    "kernel": "flash1, flash2, flash3, fused_softmax, torch, each with or without +rms",
}
_SYNONYMS = {"mxfp8": "fp8", "zbb": "zb1p", "zero-bubble": "zb1p", "swiglu": "gated"}
_SYNONYMS |= {"bfloat16": "bf16", "float16": "fp16", "flex": "deepep", "all-to-all": "alltoall"}
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# An empty cell in these columns changes the answer, so the assumption is noted.
_ASSUMED = {"vocab": 51200, "precision": "bf16", "zero": 1, "recompute": "none"}
_ASSUMED |= {"tp": 1, "pp": 1, "mbs": 1}
_DEEPSEEK_LATENTS = {"q_rank": 1536, "kv_rank": 512, "rope_dim": 64}


def complete(
    given: pd.DataFrame, source: str = "runs", cluster: Cluster | None = None
) -> pd.DataFrame:
    """Return the rows in order, filled in and joined to their hardware, with a plain index.

    `problem` says why a row cannot be projected, and `assumed` what was filled in.
    """
    if not isinstance(given, pd.DataFrame):
        raise InputError(f"{source}: is a {type(given).__name__}; give a pandas DataFrame.")
    if missing := [name for name in _REQUIRED if name not in given]:
        raise InputError(f"{source}: has no column {', '.join(missing)}; add what is missing.")
    given = given.loc[:, ~given.columns.duplicated()].reset_index(drop=True)
    given = given.reindex(columns=COLUMNS)
    problem = np.full(len(given), "", dtype=object)

    def refuse(rows: pd.Series, reason: str | np.ndarray) -> None:
        problem[:] = np.where(np.asarray(rows, bool) & (problem == ""), reason, problem)

    table = pd.DataFrame({name: _typed(given[name], name in _TEXT) for name in COLUMNS})
    for name in COLUMNS:
        expected, is_valid = _expectation(table[name], name)
        invalid = _text(given[name]).notna() & ~is_valid
        refuse(invalid, f"{name} must be {expected}")
        table[name] = table[name].mask(invalid)
    for name in _REQUIRED:
        refuse(table[name].isna(), f"{name} is empty")
    refuse(table.gbs.isna() & table.microbatches.isna(), "gbs is empty")
    refuse((table.experts > 0) & ~table.topk.between(1, table.experts), "topk must be 1 to experts")
    assumed = _assume(table)
    _fill(table)
    table = _with_hardware(table, cluster)
    # Megatron's attention comes from Transformer Engine, which has newer kernels for FP8's GPUs.
    is_newer = table.framework.str.contains("megatron") & (table.has_fp8 == 1)
    table["kernel"] = table.kernel.fillna(is_newer.map({True: "flash3+rms", False: "flash2+rms"}))
    refuse(table.node_gpus.isna(), "gpu is not one with known peak figures")
    with np.errstate(invalid="ignore"):
        rules = broken_rules(Runs(table))
    refuse(rules != "", rules)
    return table.assign(problem=problem, assumed=assumed)


def _text(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biuf":
        return column
    return column.astype("str").str.strip().str.lower().replace("", np.nan)


def _typed(column: pd.Series, is_text: bool) -> pd.Series:
    if is_text:
        return _text(column.astype("str")).replace(_SYNONYMS)
    if column.dtype.kind not in "biuf":
        column = pd.to_numeric(_text(column).replace(_TRUTH), errors="coerce")
    return pd.Series(column.to_numpy(float, na_value=np.nan))


def _expectation(column: pd.Series, name: str) -> tuple[str, pd.Series]:
    if name in _CHOICES:
        listed = _LISTED.get(name) or _CHOICES[name].replace("|", ", ")
        return f"one of {listed}", column.str.fullmatch(_CHOICES[name], na=False)
    if name in _TEXT:
        return "text", column.notna()
    least, most = int(name in _POSITIVE), _LARGEST.get(name, MAX_WIDTH)
    if name in FRACTIONAL:
        return f"a number from {least} to {most:,}", column.between(least, most)
    is_whole = column % 1 == 0
    return f"a whole number from {least} to {most:,}", column.between(least, most) & is_whole


def _assume(table: pd.DataFrame) -> pd.Series:
    notes = pd.Series("", index=table.index)
    table["mbs"] = table.mbs.fillna(table.gbs / (table.dp * table.microbatches))
    for name, value in _ASSUMED.items():
        notes += np.where(table[name].isna(), f"{name} {value}, ", "")
        table[name] = table[name].fillna(value)
    notes += np.where(table.ep.isna() & (table.experts > 0), "ep 1, ", "")
    unsized = (table.attention == "mla") & table.kv_rank.isna()
    notes += np.where(unsized, "the latent sizes of DeepSeek-V3, ", "")
    for name, size in _DEEPSEEK_LATENTS.items():
        table[name] = table[name].mask(unsized, size)
    return notes.str.removesuffix(", ")


def _fill(t: pd.DataFrame) -> None:
    """Give each empty cell its usual value, or the one that the others imply."""

    def fill(**values: object) -> None:
        for name, value in values.items():
            t[name] = t[name].fillna(value)

    fill(cp=1, ep=1, mlp="gated", framework="", attention="", dispatcher="")
    fill(kv_heads=t.heads, head_dim=t.hidden // t.heads, moe_ffn=t.ffn)
    fill(v_dim=t.head_dim, sp=(t.tp > 1).astype(float), dp=t.gpus / (t.tp * t.pp * t.cp))
    fill(gbs=t.microbatches * t.mbs * t.dp)
    t["microbatches"] = t.gbs / (t.mbs * t.dp)
    fill(schedule=pd.Series(np.where(t.vpp > 1, "interleaved", "1f1b")))
    fill(vpp=1.0 + t.schedule.isin(["interleaved", *V_SCHEDULES]))
    fill(**{name: 0 for name in COLUMNS if name not in _TEXT and name not in _POSITIVE})


def _with_hardware(table: pd.DataFrame, cluster: Cluster | None) -> pd.DataFrame:
    """Join each row to `cluster` if it has that GPU, else to its GPU's preset."""
    names, figures = {}, {}
    for name in table.gpu.dropna().unique():
        try:
            preset = preset_cluster(name)
        except InputError:
            continue
        names[name] = preset.gpu
        figures[name] = (cluster if cluster and cluster.gpu == preset.gpu else preset).columns()
    hardware = pd.DataFrame(
        list(figures.values()), list(figures), list(preset_cluster("A100").columns()), dtype=float
    )
    hardware = hardware.reindex(table.gpu).reset_index(drop=True)
    hardware["gpu_mem_gb"] = table.gpu_mem_gb.fillna(hardware.gpu_mem_gb)
    return table.assign(gpu=table.gpu.map(names), **hardware)
