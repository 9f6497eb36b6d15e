"""Turn a published table of a pipeline's operations into the traces that its ranks would write."""

import pandas as pd

from support.traces import span, write

COMPUTE = ("forward-compute", "backward-compute", "optimizer")
EMBEDDINGS = "embedding-grads-all-reduce"
# Each collective's name, and the column that its members share.
COLLECTIVES = {
    "params-all-gather": ("_allgather_base", "stage"),
    "grads-reduce-scatter": ("_reduce_scatter_base", "stage"),
    "loss-all-reduce": ("allreduce", "stage"),
    EMBEDDINGS: ("allreduce", "dp_rank"),
    "optimizer-clip-main-grad": ("allreduce", "dp_rank"),
}


def write_pipeline(table_path, folder, steps=12):
    """Write `steps` of the sampled steps, evenly spread and end to end, one trace for each rank."""
    table = pd.read_parquet(table_path).astype({"start_ts": float, "duration": float})
    numbers = sorted(table["step"].unique())
    table = table[table["step"].isin([numbers[n * len(numbers) // steps] for n in range(steps)])]
    table = with_waits_filled(table)
    table = table[table["optype"].isin([*COMPUTE, *COLLECTIVES]) | is_message(table["optype"])]
    # A send and a receive that were batched together are one kernel.
    follows = table[["start_ts", "duration"]].diff().abs().max(axis=1) < 1e-4
    table = table[~(follows & is_message(table["optype"]))]
    table = table.assign(start=table["start_ts"] * 1e6, us=table["duration"] * 1e6)
    lengths = (table["start"] + table["us"]).groupby(table["step"]).max() + 500
    begins = lengths.cumsum() - lengths + 1000
    ranks = table.groupby(["stage", "dp_rank"])
    for rank, (_, rows) in enumerate(ranks):
        events = []
        for number, (step, own) in enumerate(rows.sort_values("start").groupby("step")):
            begin = begins[step]
            events.append(span("user_annotation", f"ProfilerStep#{number}", begin, lengths[step]))
            for turn, row in enumerate(own.itertuples()):
                events += operation(row, begin + turn, begin + 400 + row.start, len(events))
            waits_us = 400 + (own["start"] + own["us"]).max() - len(own)
            events.append(span("cuda_runtime", "cudaDeviceSynchronize", begin + len(own), waits_us))
        place = {"backend": "nccl", "rank": rank, "world_size": len(ranks)}
        write(folder / f"rank-{rank}.json", events, distributedInfo=place)
    return folder


def with_waits_filled(table):
    """The tables omit two waits between a rank's last pass and the all-reduce of the embeddings.

    The last stage's ranks leave one together, so that is the all-reduce of the loss. Then the two
    ends of one pipeline wait for each other, as the all-reduce of the embeddings would make them.
    """
    ends = (table["start_ts"] + table["duration"]).where(table["optype"].str.contains("backward"))
    rows = table[table["optype"] == EMBEDDINGS]
    entered = ends.groupby([table["rank"], table["step"]]).transform("max")[rows.index]
    is_last = rows["stage"] > 0
    left = entered.groupby([rows["step"], is_last]).transform("max").where(is_last, entered) + 1e-4
    loss = rows.assign(optype="loss-all-reduce", start_ts=entered, duration=left - entered)
    longer = rows.assign(start_ts=left, duration=rows["start_ts"] + rows["duration"] - left)
    table = pd.concat([table.drop(rows.index), loss[is_last], longer], ignore_index=True)
    return table.sort_values(["rank", "step", "start_ts"])


def is_message(optypes):
    return optypes.str.endswith(("-send", "-recv"))


def operation(row, issued, start, correlation):
    op, kernel, details = row.optype, row.optype, {}
    if row.optype not in COMPUTE:
        name, shared = COLLECTIVES.get(row.optype, ("send", "dp_rank"))
        group = "data" if shared == "stage" else "pipeline" if name == "send" else row.optype
        op, kernel = "record_param_comms", "ncclDevKernel_Generic"
        details = {"Collective name": name, "In msg nelems": 2**22, "dtype": "BFloat16"}
        details["Process Group Name"] = f"{group} {getattr(row, shared)}"
    return [
        span("cpu_op", op, issued, 0.9, **details),
        span("cuda_runtime", "cudaLaunchKernel", issued + 0.1, 0.5, correlation=correlation),
        span("kernel", kernel, start, row.us, tid=7, pid=0, correlation=correlation),
    ]
