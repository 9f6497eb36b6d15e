"""The kind of each layer of a model, and how a list of them becomes the counts of a shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leverbook.errors import InputError
from leverbook.planning.mixers import Mixer
from leverbook.planning.shapes import Shape

# What mixes a layer's tokens. BOTH has attention and a mixer side by side.
FULL, SLIDING, CHUNKED, INDEXED, MIXER, BOTH = "FSCIMB"
# What follows it.
DENSE, EXPERTS = "DE"
NOTHING = "-"
# In Nemotron-H and Megatron's hybrids, a layer is one block and not a pair.
_SINGLE_BLOCKS = {"M": MIXER + NOTHING, "*": FULL + NOTHING, "-": NOTHING + DENSE, "E": "-E"}


def single_blocks(pattern: str, source: str) -> tuple[str, str]:
    """Read a pattern such as `M-M*-E` as each layer's token mixing and its MLP."""
    if unknown := sorted(set(pattern) - set(_SINGLE_BLOCKS)):
        raise unplannable(source, f"layers of the kind '{unknown[0]}'")
    pairs = [_SINGLE_BLOCKS[letter] for letter in pattern]
    return "".join(pair[0] for pair in pairs), "".join(pair[1] for pair in pairs)


def unplannable(source: str, what: str) -> InputError:
    return InputError(
        f"{source}: has {what}, which plan cannot model; it plans decoder-only language models. "
        "To plan a similar model, copy a shape from parameters/models/ and edit it."
    )


def with_layers(
    shape: Shape,
    mixing: Sequence[str],
    mlps: Sequence[str],
    window: int,
    mixer: Mixer | None,
    source: str,
    warnings: list[str],
) -> Shape:
    """Count the kinds of layer into a completed shape, and say what the counts simplify."""
    counts: dict[str, Any] = {
        "layers_without_attention": mixing.count(MIXER) + mixing.count(NOTHING),
        "layers_without_mlp": mlps.count(NOTHING),
    }
    if EXPERTS in mlps and shape.experts:
        dense = len(mlps) - mlps.count(EXPERTS)
        counts |= {"dense_layers": dense, "dense_interleaved": EXPERTS in mlps[:dense]}
    else:
        counts |= dict.fromkeys(("experts", "topk", "moe_ffn", "shared_ffn"), 0)
    if window and (windowed := mixing.count(SLIDING) + mixing.count(CHUNKED)):
        counts |= {"window": window, "windowed_layers": windowed, "chunked": CHUNKED in mixing}
    if mixer and (mixed := mixing.count(MIXER) + mixing.count(BOTH)):
        counts |= {"mixer_layers": mixed, "mixer_state": mixer.state}
        counts["mixer_width"] = round(mixer.parameters / shape.hidden)
        warnings.append(
            f"{source}: {mixed} of its {len(mixing)} layers are {mixer.name} layers. Their weights "
            "are counted exactly, but their speed and activations have not been compared with a "
            "real run, so anchor the plan on one."
        )
    if INDEXED in mixing:
        warnings.append(f"{source}: its sparse attention is timed as if it were full attention.")
    return replace(shape, **counts)
