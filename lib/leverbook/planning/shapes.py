"""The shape of a decoder-only language model, and the parameters that follow from it.

Layers with and without experts are kept apart. Otherwise each layer is costed as the average one.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from leverbook.errors import InputError

MAX_LAYERS = 4096
MAX_WIDTH = 2**24


@dataclass(frozen=True)
class Shape:
    """Zero stands for "none" or, in `kv_heads`, `head_dim`, `moe_ffn` and `v_dim`, "the usual"."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    vocab: int
    kv_heads: int = 0
    head_dim: int = 0
    mlp: Literal["gated", "plain"] = "gated"
    tied: bool = False
    experts: int = 0
    topk: int = 0
    moe_ffn: int = 0
    shared_ffn: int = 0
    # The layers of a mixture of experts that have none: the first, unless `dense_interleaved`.
    dense_layers: int = 0
    # Multi-head latent attention, if `kv_rank` is given. `head_dim` is then without `rope_dim`.
    q_rank: int = 0
    kv_rank: int = 0
    rope_dim: int = 0
    v_dim: int = 0
    window: int = 0
    windowed_layers: int = 0
    # The windows are fixed chunks of the sequence, and do not slide.
    chunked: bool = False
    dense_interleaved: bool = False
    layers_without_attention: int = 0
    layers_without_mlp: int = 0
    # Mamba, linear attention and the like: one layer's weights over `hidden`, and its state.
    mixer_layers: int = 0
    mixer_width: int = 0
    mixer_state: int = 0
    # The average layer's other weights, such as gates, over `hidden`.
    extra_width: int = 0
    # Rows of width `hidden` in other embedding tables, such as learned positions.
    lookup_rows: int = 0

    def completed(self, source: str) -> Shape:
        """Check the shape and fill in what is usual. `source` names it in errors."""
        for name, value in asdict(self).items():
            least = int(name in ("layers", "hidden", "ffn", "heads", "vocab"))
            most = MAX_LAYERS if name == "layers" else MAX_WIDTH
            if isinstance(value, int) and not least <= value <= most:
                raise InputError(
                    f"{source}: {name} is {value}; it must be from {least} to {most:,}."
                )
        rules = {
            "kv_heads must divide heads": not self.heads % (self.kv_heads or self.heads),
            "heads must divide hidden, or head_dim be given": bool(self.head_dim)
            or not self.hidden % self.heads,
            "topk must be from 1 to experts": not self.experts or 1 <= self.topk <= self.experts,
            "no count of layers can exceed layers": self.layers
            >= max(
                self.dense_layers,
                self.mixer_layers,
                self.windowed_layers + self.layers_without_attention,
                self.layers_without_mlp + expert_layers(self),
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"{source}: {rule}; correct the model's shape.")
        head_dim = self.head_dim or self.hidden // self.heads
        return replace(
            self,
            kv_heads=self.kv_heads or self.heads,
            head_dim=head_dim,
            v_dim=self.v_dim or head_dim,
            moe_ffn=(self.moe_ffn or self.ffn) if self.experts else 0,
        )

    @property
    def attention(self) -> str:
        return "mla" if self.kv_rank else "mha" if self.kv_heads == self.heads else "gqa"

    @property
    def parameters(self) -> int:
        """All but biases, which are under 0.1% of a large model."""
        return round(float(count_parameters(self, self.experts)))

    @property
    def active_parameters(self) -> int:
        """Those that one token uses, with both embedding tables."""
        return round(float(count_parameters(self, self.topk)))


# The functions below take a Shape, or anything with the same names as arrays.


def up_matrices(shape: Any) -> Any:
    """Return how many matrices widen the input of an MLP."""
    return 1 + (shape.mlp == "gated")


def query_width(shape: Any) -> Any:
    return shape.heads * (shape.head_dim + shape.rope_dim)


def key_value_width(shape: Any) -> Any:
    return shape.kv_heads * (shape.head_dim + shape.rope_dim + shape.v_dim)


def latent_width(shape: Any) -> Any:
    return shape.q_rank + shape.kv_rank + shape.rope_dim


def attention_share(shape: Any) -> Any:
    return 1 - shape.layers_without_attention / shape.layers


def mlp_share(shape: Any) -> Any:
    """Return the share of the layers without experts that have an MLP."""
    return 1 - shape.layers_without_mlp / np.maximum(shape.layers - expert_layers(shape), 1)


def other_width(shape: Any) -> Any:
    """Return the average layer's weights in mixers and gates, over `hidden`."""
    return shape.mixer_width * shape.mixer_layers / shape.layers + shape.extra_width


def mixing_parameters(shape: Any) -> Any:
    """Count all of the average layer but its MLP."""
    others = shape.hidden * (other_width(shape) + 2)
    return attention_share(shape) * attention_weights(shape) + others


def attention_weights(shape: Any) -> Any:
    query = np.where(shape.q_rank > 0, shape.q_rank, shape.hidden) * query_width(shape)
    key_value = np.where(shape.kv_rank > 0, shape.kv_rank, shape.hidden) * shape.kv_heads
    output = shape.heads * shape.v_dim * shape.hidden
    down_and_norms = shape.hidden * latent_width(shape) + shape.q_rank + shape.kv_rank
    return query + key_value * (shape.head_dim + shape.v_dim) + output + down_and_norms


def mlp_parameters(shape: Any, width: Any) -> Any:
    return (up_matrices(shape) + 1) * shape.hidden * width


def dense_layer_parameters(shape: Any) -> Any:
    return mixing_parameters(shape) + mlp_share(shape) * mlp_parameters(shape, shape.ffn)


def unrouted_parameters(shape: Any) -> Any:
    """Count what every token passes in a layer of experts: attention, router, shared expert."""
    router = shape.hidden * shape.experts
    return mixing_parameters(shape) + router + mlp_parameters(shape, shape.shared_ffn)


def expert_layers(shape: Any) -> Any:
    return np.where(shape.experts > 0, shape.layers - shape.dense_layers, 0)


def count_parameters(shape: Any, experts: Any) -> Any:
    """Count the whole model as if each layer of experts had `experts` of them."""
    routed = unrouted_parameters(shape) + experts * mlp_parameters(shape, shape.moe_ffn)
    dense = (shape.layers - expert_layers(shape)) * dense_layer_parameters(shape)
    rows = (2 - shape.tied) * shape.vocab + shape.lookup_rows + 1
    return dense + expert_layers(shape) * routed + rows * shape.hidden


def keys_per_query(shape: Any, seq_len: Any) -> Any:
    """Return how many keys a query meets under the causal mask, averaged over the layers."""
    window = np.where(shape.window > 0, np.minimum(shape.window, seq_len), seq_len)
    windowed = window * np.where(shape.chunked, 0.5, 1 - window / (2 * seq_len))
    share = shape.windowed_layers / shape.layers
    return share * windowed + (attention_share(shape) - share) * seq_len / 2


def flops_per_token(shape: Any, seq_len: Any) -> Any:
    """Count a forward and a backward pass, with causal attention and without recomputation."""
    lookup = ((1 - shape.tied) * shape.vocab + shape.lookup_rows) * shape.hidden
    width = query_width(shape) + shape.heads * shape.v_dim
    scores = shape.layers * width * keys_per_query(shape, seq_len)
    return 6 * (count_parameters(shape, shape.topk) - lookup + scores)
