"""Derive the planner's default constants, and score them on studies that they have not seen.

`aleph_alpha` is left out, because its licence is non-commercial, and so is `maxtext_mi355x`,
because the defaults are for PyTorch.
"""

import pandas as pd
from bench_plan_accuracy import MEASURED, QUIET_ULTRASCALE, errors, held_out, read_runs
from measure import print_table

from leverbook.planning.calibration import fit, memory_misfits, time_misfits
from leverbook.planning.constants import MEMORY_CONSTANTS, TIME_CONSTANTS, Constants
from leverbook.planning.projection import read_measurements
from leverbook.planning.run_arrays import Runs
from leverbook.planning.step_time import step_time

# From counting bytes and from what is usual, before any fit.
FIRST_GUESS = Constants(
    pace=1.0,
    matmul_efficiency=0.88,
    matmul_tail=0.5,
    fp8_speedup=1.8,
    attention_efficiency=0.6,
    elementwise_passes=1.5,
    norm_bytes=30,
    score_bytes=12,
    loss_bytes=12,
    accumulation_bytes=4,
    recompute_cost=1.0,
    routing_passes=3.0,
    host_ms=1.5,
    tensor_host_ms=1,
    gathered_loss_bytes=0.5,
    congestion=0.05,
    gathered_input_size=0.3,
    expert_host_ms=2.5,
    step_ms=20,
    optimizer_bytes=60,
    link_efficiency=0.7,
    nic_efficiency=0.7,
    latency_scale=1.5,
    tensor_overlap=0.2,
    context_overlap=0.7,
    expert_overlap=0.4,
    paired_overlap=0.75,
    expert_imbalance=0.15,
    pipeline_overlap=0.5,
    gradient_overlap=0.6,
    fsdp_overlap=0.85,
    bubble_scale=1.0,
    gradient_size=4,
    optimizer_size=12,
    activation_scale=1.1,
    residual_scale=1.1,
    norm_size=6,
    logit_size=8,
    gathered_logit_size=0.3,
    overhead_gb=2,
)
TIME_STUDIES = {
    **{
        name: f"group == '{name}'"
        for name in ("korthikanti2022", "llm_foundry", "torchtitan", "zero_bubble")
    },
    "ultrascale": QUIET_ULTRASCALE,
    "megatron_bridge, dense": "group == 'megatron_bridge' and experts == 0",
    "megatron_bridge, MoE": "group == 'megatron_bridge' and experts > 0",
    "moe_model_zoo": "group == 'moe_model_zoo'",
    "primus_validation": "group == 'primus_validation' and tp > 0",
}
MEMORY_STUDIES = ["group == 'ultrascale' and pp == 1", "group == 'torchtitan'"]
# Software differs between studies by more than runs do within one, and no study should rule.
NOISE, WORTH = 0.1, 8
# One factor on all times would only trade places with the others.
FITTED = tuple(name for name in TIME_CONSTANTS if name != "pace")
# Experts and AMD: the label, the study, its rows, what is held out, and what anchors must share.
BLIND = [
    ("megatron_bridge, MoE", "megatron_bridge", "experts > 0", "model", "group"),
    ("The same, within a release", "megatron_bridge", "experts > 0", "model", "release"),
    ("moe_model_zoo", "moe_model_zoo", "experts > 0", "pp", "group"),
    ("maxtext_mi355x", "maxtext_mi355x", "experts > 0", "mbs", "group"),
    ("primus_validation", "primus_validation", "gpus > 0", "gpus", "group"),
]


def usable(runs, query):
    table = read_measurements(runs.query(query), query)
    return table[(table.problem == "") & (table.status == "ok")]


def tuned(studies):
    misfits = [misfit for table in studies for misfit in time_misfits(table)]
    return fit(misfits, FITTED, FIRST_GUESS, NOISE, WORTH)


def blind_errors(runs, study, query, column, shared):
    """Anchor within a study, starting from defaults that were derived without any of it."""
    others = [rows for name, rows in TIME_STUDIES.items() if not name.startswith(study)]
    defaults = tuned(usable(runs, rows) for rows in others)
    rows = runs[runs.group == study].query(query)
    projected = pd.concat(held_out(part, column, defaults) for _, part in rows.groupby(shared))
    return (projected.step_time_s / rows.step_time_s - 1).abs().dropna()


def main():
    if not MEASURED.exists():
        print(f"Skipped: the published runs are not at {MEASURED}.")
        return
    runs = read_runs()

    studies = {name: usable(runs, query) for name, query in TIME_STUDIES.items()}
    sized = [usable(runs, query).dropna(subset="peak_mem_gb") for query in MEMORY_STUDIES]
    misfits = [misfit for table in sized for misfit in memory_misfits(table)]
    derived = fit(misfits, MEMORY_CONSTANTS, tuned(studies.values()), NOISE, WORTH)
    columns = [vars(constants) for constants in (FIRST_GUESS, derived, Constants())]
    print_table(
        ["Constant", "First guess", "Derived", "Shipped"],
        [[name, *(f"{column[name]:.3g}" for column in columns)] for name in columns[0]],
    )
    lines = []
    for name, table in studies.items():
        blind = tuned(other for other in studies.values() if other is not table)
        scores = [errors(step_time(Runs(table), k), table.step_time_s)[0] for k in (derived, blind)]
        lines.append([name, *scores])
    print()
    print_table(["Median step-time error", "Tuned with it", "Tuned without it"], lines)
    lines = []
    for label, *scored in BLIND:
        error = blind_errors(runs, *scored)
        figures = [f"{error.median():.1%}", f"{error.quantile(0.9):.1%}"]
        lines.append([label, str(len(error)), scored[2], *figures])
    print()
    print_table(
        ["Anchored, and left out of the defaults", "Runs", "Held out", "Median", "p90"], lines
    )


if __name__ == "__main__":
    main()
