"""Runs as arrays, so that one pass of the cost model serves any number of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from leverbook.planning.layouts import V_SCHEDULES, chunk_layers, chunk_stage
from leverbook.planning.shapes import (
    dense_layer_parameters,
    mlp_parameters,
    unrouted_parameters,
)

EVERY_LAYER = 10**6


class Runs:
    """The columns of a complete table of runs, as attributes: numbers as floats, text as text."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getattr__(self, name: str) -> np.ndarray:
        column = self.table[name]
        values = column.to_numpy(float) if column.dtype.kind in "biuf" else column.to_numpy(str)
        setattr(self, name, values)
        return values

    def among(self, name: str, choices: Iterable[str]) -> np.ndarray:
        return np.isin(getattr(self, name), list(choices))

    @cached_property
    def recomputed(self) -> np.ndarray:
        """How many layers of a chunk are recomputed whole."""
        codes, names = pd.factorize(self.table["recompute"])
        counts = [EVERY_LAYER if n == "full" else int(n.partition(":")[2] or 0) for n in names]
        return np.array(counts, dtype=int)[codes]

    @cached_property
    def tokens(self) -> np.ndarray:
        """The tokens of one micro-batch that one tensor-parallel group holds."""
        return self.mbs * self.seq_len / self.cp

    @cached_property
    def sequence_shards(self) -> np.ndarray:
        """Over how many GPUs the norms and residuals are split."""
        return np.where(self.sp == 1, self.tp, 1)

    @cached_property
    def replicas(self) -> np.ndarray:
        return self.dp * self.cp

    @cached_property
    def expert_replicas(self) -> np.ndarray:
        """Experts are not split by tp, so its GPUs hold other experts or copies."""
        return self.replicas * self.tp / self.ep

    @cached_property
    def routed_copies(self) -> np.ndarray:
        """The rows that experts work on for each token, with any padding to their capacity."""
        return self.topk * np.where(self.capacity_factor > 0, self.capacity_factor, 1)

    @cached_property
    def uses_deepep(self) -> np.ndarray:
        """Unless a run names its dispatcher, it has the one that a plan would export."""
        return (self.dispatcher == "deepep") | (self.dispatcher == "") & (self.ep > self.node_gpus)

    @cached_property
    def reshards(self) -> np.ndarray:
        """FSDP frees each layer after use, except in a pipeline, which gathers once a step."""
        return (self.zero == 3) & (self.pp == 1)

    @cached_property
    def is_flash(self) -> np.ndarray:
        return np.char.startswith(self.kernel, "flash")

    @cached_property
    def unfused_norm(self) -> np.ndarray:
        return ~np.char.endswith(self.kernel, "+rms")

    @cached_property
    def stages(self) -> Stages:
        names = ["layers", "dense_layers", "dense_interleaved", "experts", "pp", "vpp"]
        names += ["first_layers", "last_layers"]
        keys = pd.DataFrame({name: getattr(self, name).astype(int) for name in names})
        keys = keys.assign(redone=self.recomputed, v=self.among("schedule", V_SCHEDULES))
        codes = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
        kinds = [_stage_layers(*key) for key in keys.drop_duplicates().itertuples(index=False)]
        pp = self.pp.astype(int)
        starts, run = np.cumsum(pp) - pp, np.repeat(np.arange(len(self)), pp)
        number = np.arange(len(run)) - starts[run]
        kind_starts = np.cumsum([0, *map(len, kinds)])
        counts = np.concatenate(kinds)[kind_starts[codes][run] + number].T.astype(float)
        return Stages(self, run, starts, number, *counts)


@dataclass(frozen=True)
class Stages:
    """The pipeline stages of all runs, end to end. Layers are counted over a stage's chunks."""

    runs: Runs
    run: np.ndarray
    starts: np.ndarray
    number: np.ndarray
    dense: np.ndarray
    routed: np.ndarray
    dense_redone: np.ndarray
    routed_redone: np.ndarray
    has_head: np.ndarray

    def of(self, values: Any) -> np.ndarray:
        """Give each stage its run's value."""
        return values[..., self.run]

    def largest(self, values: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(values, self.starts)

    def total(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.starts, axis=-1)

    def where_largest(self, values: np.ndarray) -> np.ndarray:
        """Return the position of each run's largest stage."""
        is_largest = values == self.of(self.largest(values))
        return self.largest(np.where(is_largest, np.arange(len(values)), 0))

    @cached_property
    def parameters(self) -> Mapping[str, np.ndarray]:
        """What one GPU of each stage computes with, before any sharding over replicas."""
        r = self.runs
        has_embedding = self.number == 0
        tables = has_embedding + self.has_head - has_embedding * self.has_head * self.of(r.tied)
        common = self.dense * self.of(dense_layer_parameters(r))
        common += self.routed * self.of(unrouted_parameters(r)) + tables * self.of(
            r.vocab * r.hidden
        )
        common += has_embedding * self.of(r.lookup_rows * r.hidden)
        experts = self.routed * self.of(r.experts / r.ep * mlp_parameters(r, r.moe_ffn))
        return {"common": common / self.of(r.tp), "experts": experts}

    @cached_property
    def shard(self) -> np.ndarray:
        """One GPU's share of the parameters when replicas divide them."""
        common = self.parameters["common"] / self.of(self.runs.replicas)
        return common + self.parameters["experts"] / self.of(self.runs.expert_replicas)


def chunk_contents(
    sizes: Iterable[int], dense_layers: int, redone: int, interleaved: bool = False
) -> np.ndarray:
    """Count in each chunk: dense and routed layers, those of each that are recomputed, the head."""
    size = np.array(list(sizes))
    dense = np.clip(dense_layers - (np.cumsum(size) - size), 0, size)
    dense_redone = np.minimum(dense, redone)
    if interleaved:
        dense = np.diff(-(-np.cumsum(size) * dense_layers // size.sum()), prepend=0)
        dense_redone = -(-np.minimum(size, redone) * dense // np.maximum(size, 1))
    routed_redone = np.minimum(size, redone) - dense_redone
    has_head = np.arange(len(size)) == len(size) - 1
    return np.column_stack([dense, size - dense, dense_redone, routed_redone, has_head])


@lru_cache(maxsize=8192)
def _stage_layers(
    layers: int,
    dense_layers: int,
    interleaved: int,
    experts: int,
    pp: int,
    vpp: int,
    first: int,
    last: int,
    redone: int,
    v_shaped: bool,
) -> np.ndarray:
    sizes = chunk_layers(layers, pp * vpp, first, last)
    chunks = chunk_contents(sizes, dense_layers if experts else layers, redone, bool(interleaved))
    stages = np.zeros((pp, chunks.shape[1]), int)
    np.add.at(stages, [chunk_stage(chunk, pp, v_shaped) for chunk in range(pp * vpp)], chunks)
    return stages
