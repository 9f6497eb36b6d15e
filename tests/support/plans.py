"""Jobs and runs for the planner's tests."""

import pandas as pd

from leverbook.planning import Search, calibrate, define_job, load_cluster, load_model

LLAMA_8B = {
    "layers": 32,
    "hidden": 4096,
    "ffn": 14336,
    "heads": 32,
    "kv_heads": 8,
    "vocab": 128256,
    "gpu": "H100",
    "gpus": 16,
    "precision": "bf16",
    "seq_len": 4096,
    "gbs": 128,
    "tp": 1,
    "pp": 1,
    "zero": 1,
    "recompute": "none",
    "mbs": 1,
}
MIXTRAL = {"experts": 8, "topk": 2, "vocab": 32000}


def runs(*changes):
    """A table with a row of Llama 3 8B for each dict of changes."""
    return pd.DataFrame([LLAMA_8B | change for change in changes or [{}]])


def job_of(model="llama3-8b", gpu="MI300X", gpus=8, **batch):
    return define_job(load_model(str(model)), load_cluster(gpu), gpus, **batch)


def search_of(folder, job=None, **options):
    job = job or job_of(seq_len=2048, global_batch=32)
    return Search(job, calibrate(job, None), folder / "trials.jsonl", **options)
