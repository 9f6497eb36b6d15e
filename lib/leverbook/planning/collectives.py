"""Seconds that collectives take, over a mesh or a switch inside nodes and NICs between them.

A group is `size` GPUs whose ranks are `stride` apart. Each GPU has its own share of the NICs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from leverbook.planning.constants import Constants
from leverbook.planning.run_arrays import Runs

# The part of the shorter phase of a hierarchical collective that pipelining does not hide.
UNPIPELINED = 0.1


def all_gather(r: Runs, k: Constants, nbytes: Any, size: Any, stride: Any = 1) -> np.ndarray:
    """Time a gather that ends with `nbytes` on each GPU. A reduce-scatter takes as long."""
    local, nodes = _span(r, size, stride)
    inside = nbytes * (local - 1) / local / _link_rate(r, k, local)
    outside = nbytes / local * (nodes - 1) / nodes / _nic_rate(r, k)
    latency = (local - 1) * r.link_latency + (nodes - 1) * r.nic_latency
    moving = np.maximum(inside, outside) + UNPIPELINED * np.minimum(inside, outside)
    return moving + k.latency_scale * latency


def all_to_all(r: Runs, k: Constants, nbytes: Any, size: Any, copies: Any = 1) -> np.ndarray:
    """Time an exchange in which each GPU sends `copies` of its `nbytes` to peers at random.

    DeepEP sends a token once to each node and once to each GPU. A plain exchange sends every copy.
    """
    local, nodes = _span(r, size, 1)
    to_gpu, to_node = (
        np.where(r.uses_deepep, 1 - (1 - 1 / places) ** copies, copies / places)
        for places in (size, nodes)
    )
    peers = np.where(r.uses_deepep, nodes, 1) * (local - 1)
    inside = nbytes * to_gpu * peers / _link_rate(r, k, local)
    outside = nbytes * to_node * (nodes - 1) / _nic_rate(r, k)
    latency = (local - 1) * r.link_latency + (nodes - 1) * r.nic_latency
    return np.maximum(inside, outside) + k.latency_scale * latency


def send(r: Runs, k: Constants, nbytes: Any, size: Any, stride: Any) -> np.ndarray:
    """Time the slowest send between neighbours in a group."""
    inside = nbytes / _link_rate(r, k, 2) + k.latency_scale * r.link_latency
    outside = nbytes / _nic_rate(r, k) + k.latency_scale * r.nic_latency
    return np.where(size * stride > r.node_gpus, outside, inside) * (size > 1)


def exposed(traffic: Any, compute: Any, overlap: Any) -> np.ndarray:
    """Return the time of `traffic` that shows when `compute` hides a share `overlap` of it."""
    return traffic - overlap * np.minimum(traffic, compute)


def _span(r: Runs, size: Any, stride: Any) -> tuple[np.ndarray, np.ndarray]:
    local = np.clip(r.node_gpus // stride, 1, size)
    return local, size / local


def _nic_rate(r: Runs, k: Constants) -> np.ndarray:
    """A larger job crosses more switches, where its flows collide."""
    return r.nic_rate * k.nic_efficiency / np.maximum(r.gpus / r.node_gpus / 2, 1) ** k.congestion


def _link_rate(r: Runs, k: Constants, local: Any) -> np.ndarray:
    """On a mesh each peer has a link of its own, so a small group leaves most of them idle."""
    return r.link_rate * k.link_efficiency * np.where(r.is_mesh, np.maximum(local - 1, 1), 1)
