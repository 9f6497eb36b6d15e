"""The question that a plan answers: this model and this batch, on so many GPUs."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from leverbook.errors import InputError
from leverbook.planning.clusters import Cluster
from leverbook.planning.layouts import AXES, Layout
from leverbook.planning.models import Model
from leverbook.planning.shapes import MAX_WIDTH
from leverbook.planning.tables import complete

USUAL_SEQ_LEN = 4096
USUAL_BATCH_TOKENS = 4 * 2**20
FRAMEWORK = "megatron"


@dataclass(frozen=True)
class Job:
    model: Model
    cluster: Cluster
    gpus: int
    seq_len: int
    global_batch: int
    precision: str

    @cached_property
    def columns(self) -> dict[str, Any]:
        """What all layouts of the job share, as columns of a table of runs."""
        return asdict(self.model.shape) | {
            "attention": self.model.shape.attention,
            "gpu": self.cluster.gpu,
            "gpus": self.gpus,
            "framework": FRAMEWORK,
            "precision": self.precision,
            "seq_len": self.seq_len,
            "gbs": self.global_batch,
        }

    def like(self, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in a measured run from this job. One that gives `hidden` has its own model."""
        own = {"attention", *asdict(self.model.shape)} if "hidden" in given else set()
        own |= {"gbs"} if "microbatches" in given else set()
        return {name: value for name, value in self.columns.items() if name not in own} | given

    def row(self, layout: Layout) -> pd.DataFrame:
        """Return a complete table of one run, whose `problem` says if it is illegal."""
        return complete(pd.DataFrame([self.columns | asdict(layout)]), cluster=self.cluster)

    def rows(self, layouts: pd.DataFrame) -> pd.DataFrame:
        """Complete many layouts at once, unchecked."""
        shared = self._shared | {axis: layouts[axis] for axis in AXES}
        table = pd.DataFrame(shared, index=layouts.index)
        dp = self.gpus / (table.tp * table.pp * table.cp)
        return table.assign(dp=dp, microbatches=self.global_batch / (dp * table.mbs))

    @cached_property
    def _shared(self) -> dict[str, Any]:
        return self.row(Layout()).drop(columns=["problem", "assumed"]).iloc[0].to_dict()


def define_job(
    model: Model,
    cluster: Cluster,
    gpus: int | None = None,
    seq_len: int | None = None,
    global_batch: int | None = None,
    precision: str | None = None,
) -> Job:
    """What is not given comes from the model's file, or else is what is usual in pre-training."""
    node = cluster.gpus_per_node or 1
    gpus, seq_len = _first(gpus, node), _first(seq_len, model.seq_len, USUAL_SEQ_LEN)
    for name, value in {"gpus": gpus, "seq_len": seq_len}.items():
        _check_size(name, value)
    global_batch = _first(global_batch, model.global_batch, _usual_batch(gpus, node, seq_len))
    _check_size("global_batch", global_batch)
    if gpus > node and gpus % node:
        raise InputError(
            f"gpus is {gpus}; above one node it must be a multiple of {node}, "
            "or of the gpus_per_node in a --cluster file."
        )
    precision = (precision or model.precision or "bf16").lower()
    if "fp4" in precision:
        raise InputError(
            f"{model.name} is to train in FP4, which plan cannot model; give --precision fp8 to "
            "plan the same model in FP8."
        )
    if precision not in ("bf16", "fp8"):
        raise InputError(f"precision is '{precision}'; give bf16 or fp8.")
    if precision == "fp8" and not cluster.columns()["has_fp8"]:
        raise InputError(f"The {cluster.gpu} has no FP8; give --precision bf16.")
    return Job(model, cluster, gpus, seq_len, global_batch, precision)


def _usual_batch(gpus: int, node: int, seq_len: int) -> int:
    """Give each GPU as many sequences as the next or, if one is too many, let a node share it."""
    sequences = USUAL_BATCH_TOKENS / seq_len
    if each := round(sequences / gpus):
        return each * gpus
    sharing = (n for n in range(2, node) if gpus % n == 0 and gpus / n < 2 * sequences)
    return max(gpus // next(sharing, node), 1)


def _first(*values: int | None) -> int:
    return next(value for value in values if value is not None)


def _check_size(name: str, value: int) -> None:
    if not 1 <= value <= MAX_WIDTH:
        raise InputError(f"{name} is {value}; it must be from 1 to {MAX_WIDTH:,}.")
