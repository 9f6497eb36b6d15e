"""Score `project` on published runs, each study by itself.

An anchored figure holds out each model size or GPU count in turn, and anchors on the rest of
that study.
"""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import pandas as pd
from measure import SHARED_DATA, print_table

from leverbook import project
from leverbook.planning.constants import Constants
from leverbook.planning.projection import project_from
from leverbook.planning.tables import COLUMNS

MEASURED = SHARED_DATA / "training-runs" / "measured.csv"
FLASH2 = "group == 'aleph_alpha' and kernel in ['flash2', 'flash2+rms']"
QUIET_ULTRASCALE = "group == 'ultrascale' and pp == 1 and tp <= 8 and gpus <= 128"
# The study, its rows, and the column that is held out.
TIME = [
    ("aleph_alpha, flash2", FLASH2, "model"),
    ("aleph_alpha, flash2", FLASH2, "gpus"),
    ("llm_foundry", "group == 'llm_foundry'", "model"),
    ("ultrascale, pp = 1, tp ≤ 8, ≤ 128 GPUs", QUIET_ULTRASCALE, "gpus"),
    ("ultrascale, all", "group == 'ultrascale'", "gpus"),
    ("korthikanti2022", "group == 'korthikanti2022'", "model"),
    ("torchtitan", "group == 'torchtitan'", "model"),
    ("zero_bubble", "group == 'zero_bubble'", "model"),
    ("megatron_bridge, dense", "group == 'megatron_bridge' and experts == 0", "model"),
    ("megatron_bridge, MoE", "group == 'megatron_bridge' and experts > 0", "model"),
    ("moe_model_zoo, MoE", "group == 'moe_model_zoo'", "pp"),
    ("maxtext_mi355x, MoE on AMD", "group == 'maxtext_mi355x'", "mbs"),
    ("primus_validation, AMD", "group == 'primus_validation'", "gpus"),
]
MEMORY = [
    ("ultrascale, pp = 1", "group == 'ultrascale' and pp == 1", "gpus"),
    ("ultrascale, all", "group == 'ultrascale'", "gpus"),
    ("torchtitan", "group == 'torchtitan'", "model"),
    ("zero_bubble", "group == 'zero_bubble'", "model"),
]


def read_runs():
    """Read the runs. Where only a throughput is published, take 8 micro-batches for each stage."""
    runs = pd.read_csv(MEASURED)
    batch = 8 * runs.pp * runs.mbs * runs.dp
    open_batch = runs.gbs.isna() & (runs.group == "primus_validation")
    seconds = batch * runs.seq_len / runs.gpus / runs.tokens_per_s_per_gpu
    notes = runs.notes.fillna("")
    # What the notes say of the experts, in the columns that the planner has for that.
    dispatchers = {"DeepEP": "deepep", "plain all-to-all": "alltoall", "dense dispatch": "einsum"}
    runs = runs.assign(
        dispatcher=notes.str.extract(f"({'|'.join(dispatchers)})")[0].map(dispatchers),
        capacity_factor=notes.str.extract(r"capacity factor ([\d.]+)")[0].astype(float),
        balanced=runs.group == "megatron_bridge",
        ep_overlap=notes.str.contains("all-to-all overlap"),
        release=notes.str.extract(r"container ([\d.]+)")[0],
    )
    return runs.assign(
        gbs=runs.gbs.mask(open_batch, batch), step_time_s=runs.step_time_s.mask(open_batch, seconds)
    )


def inputs(rows):
    return rows[[name for name in COLUMNS if name in rows]]


def held_out(rows, column, defaults=None):
    defaults, folds = defaults or Constants(), (rows[column] == v for v in rows[column].unique())
    parts = (project_from(defaults, inputs(rows[fold]), rows[~fold]) for fold in folds)
    return pd.concat(parts).loc[rows.index]


def errors(projected, measured):
    error = (projected / measured - 1).abs().dropna()
    return [f"{error.median():.1%}", f"{error.quantile(0.9):.1%}"]


def time_score(rows, projected):
    known = rows.step_time_s.notna() & projected.step_time_s.notna()
    inside = rows.step_time_s.between(projected.step_time_low_s, projected.step_time_high_s)
    return [*errors(projected.step_time_s, rows.step_time_s), f"{inside[known].mean():.0%}"]


def memory_score(rows, projected):
    under = (rows.peak_mem_gb <= projected.memory_high_gb)[rows.peak_mem_gb.notna()]
    return [*errors(projected.memory_gb, rows.peak_mem_gb), f"{under.mean():.0%}"]


def fit_score(rows, projected):
    rows = rows[rows.status != "failed"]
    fits, failed = projected.fits[rows.index], rows.status == "oom"
    return [f"{(fits != failed).mean():.1%}", f"{fits[failed].sum()} of {failed.sum()}"]


def main():
    if not MEASURED.exists():
        print(f"Skipped: the published runs are not at {MEASURED}.")
        return
    runs, done = read_runs(), {}

    def table(title, studies, column, score, figures):
        lines = []
        for name, query, fold in studies:
            rows = runs.query(query)
            if (query, fold) not in done:
                done[query, fold] = project(inputs(rows)), held_out(rows, fold)
            plain, anchored = done[query, fold]
            count = (rows[column].notna() & (rows.status != "failed") & plain.mfu.notna()).sum()
            lines.append([name, str(count), *score(rows, plain), fold, *score(rows, anchored)])
        unanchored, anchored = (
            [f"{how}: {figures[0]}", *figures[1:]] for how in ("Unanchored", "Anchored")
        )
        print_table([title, "Runs", *unanchored, "Held out", *anchored], lines)
        print()

    table("Step time", TIME, "step_time_s", time_score, ["median", "p90", "in interval"])
    table("Memory", MEMORY, "peak_mem_gb", memory_score, ["median", "p90", "under bound"])
    table("Fits or not", TIME[:2], "status", fit_score, ["right", "OOMs called safe"])


if __name__ == "__main__":
    main()
