"""What stands in place of attention in a hybrid model: its weights and its recurrent state."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mixer:
    """One layer's token mixer. `state` counts the elements that each token updates."""

    name: str
    parameters: int
    state: int


def mamba(hidden: int, inner: int, state: int, rank: int, kernel: int) -> Mixer:
    per_channel = 3 * hidden + 2 * rank + 3 * state + kernel + 3
    return Mixer("Mamba", inner * per_channel, inner * state)


def mamba2(hidden: int, inner: int, state: int, groups: int, heads: int, kernel: int) -> Mixer:
    convolved = inner + 2 * groups * state
    weights = hidden * (2 * inner + convolved + heads) + convolved * (kernel + 1) + inner
    return Mixer("Mamba-2", weights, inner * state)


def gated_delta_net(
    hidden: int, key_heads: int, key_dim: int, value_heads: int, value_dim: int, kernel: int
) -> Mixer:
    keys, values = key_heads * key_dim, value_heads * value_dim
    weights = hidden * (2 * keys + 3 * values + 2 * value_heads) + kernel * (2 * keys + values)
    return Mixer("linear attention", weights, values * key_dim)


def kimi_delta(hidden: int, heads: int, head_dim: int, kernel: int, low_rank: bool) -> Mixer:
    width = heads * head_dim
    gate = head_dim * (hidden + width) if low_rank else hidden * width
    weights = hidden * (4 * width + heads) + 2 * gate + 3 * kernel * width
    return Mixer("linear attention", weights, width * head_dim)


def lightning(hidden: int, heads: int, head_dim: int) -> Mixer:
    return Mixer("linear attention", 5 * hidden * heads * head_dim, heads * head_dim**2)


def short_convolution(hidden: int, kernel: int) -> Mixer:
    return Mixer("convolution", hidden * (4 * hidden + kernel), hidden * kernel)


def gated_recurrence(hidden: int, width: int, blocks: int, kernel: int) -> Mixer:
    return Mixer("recurrent", width * (3 * hidden + 2 * width // blocks + kernel + 6), width)
