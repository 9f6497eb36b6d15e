"""How fast the first pass of a search is, and how long a whole plan takes."""

import json
import sys
import tempfile
import time
from pathlib import Path

from measure import measure, print_table

from leverbook.planning import Search, calibrate, define_job, load_cluster, load_model

TARGET_LAYOUTS_PER_S, TARGET_REPORT_S = 10_000, 30
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "hidden_act": "silu",
    "num_hidden_layers": 94,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}


def figures(model, gpu, gpus, out):
    job = define_job(load_model(model), load_cluster(gpu), gpus)
    started = time.process_time()
    count = len(Search(job, calibrate(job, None), out / "trials.jsonl").first_pass())
    rate = count / (time.process_time() - started)
    plan = [sys.executable, "-m", "leverbook", "plan", model, "--gpu", gpu, "--gpus", gpus]
    cost = measure([*plan, "--out", out])
    return [
        f"{job.model.name} on {gpus:,} {gpu}",
        f"{count:,}",
        f"{rate:,.0f} ({rate / TARGET_LAYOUTS_PER_S:.1f}× the target)",
        f"{cost.wall_s:.1f} s (target {TARGET_REPORT_S})",
        f"{cost.cpu_s:.1f} s",
        f"{cost.largest_process_mib:,.0f} MiB",
    ]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "Qwen3-235B-A22B", "config.json")
        config.parent.mkdir()
        config.write_text(json.dumps(QWEN3_MOE))
        jobs = [
            ("llama3-70b", "MI355X", 32),
            (str(config), "MI355X", 64),
            ("deepseek-v3", "H100", 1024),
            ("llama3-405b", "H100", 8192),
        ]
        rows = [figures(*job, Path(scratch, str(n))) for n, job in enumerate(jobs)]
    print_table(["Job", "Layouts", "First pass, per second", "Report", "CPU", "Memory"], rows)


if __name__ == "__main__":
    main()
