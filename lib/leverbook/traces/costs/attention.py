"""Fused attention: dense, causal, in a sliding window, over packed sequences, and paged."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from leverbook.traces.costs.call import Call, Count, Model, Tensor, aten, library, needs

# Servers that are patched for it write the sums over a step's requests into its annotation:
# of the query lengths, the key lengths, and their products.
REQUEST_SUMS = r"sq_?sk|context_\d+\(\d+_\d+\)"
_SUMS = re.compile(r"sq(\d+)sk(\d+)sqsq(\d+)sqsk(\d+)")
_NAMED_SUM = re.compile(r"([cg])_(sq|sk|sqsq|sqsk)=(\d+)")
_PREFILL_SUMS = re.compile(r"context_\d+\((\d+)_(\d+)\)_generation_0\(")


class _Mask(NamedTuple):
    is_causal: bool
    # How many keys before and after its own a query sees; below zero for all.
    left: int = -1
    right: int = -1
    # Whether the first query lines up with the first key, or the last with the last.
    from_start: bool = False

    def pairs(self, queries: float, keys: float) -> float:
        """Return how many scores are computed for one head of one sequence."""
        right = 0 if self.is_causal else self.right
        if self.left < 0 and right < 0:
            return queries * keys
        if self.is_causal and not 0 <= self.left < keys and queries == keys:
            return queries * keys / 2
        shift = 0 if self.from_start else keys - queries

        def up_to(offset: float) -> float:
            """Sum, over the queries, the keys before the query's own place plus `offset`."""
            return _ramp(queries + shift + offset, keys) - _ramp(shift + offset, keys)

        seen = up_to(right + 1) if right >= 0 else queries * keys
        return seen - (up_to(-self.left) if self.left >= 0 else 0)


def _ramp(count: float, top: float) -> float:
    """Return the sum of min(j, top) for j from 0 to count - 1."""
    rising = min(max(count, 0), top)
    return rising * (rising - 1) / 2 + max(count - top, 0) * top


def _count(query: Tensor, value_width: int, pairs: float, kv_bytes: float, backward: bool) -> Count:
    """`pairs` counts the scores of all heads and sequences."""
    # Backward recomputes the scores, then takes four more products.
    key_products, value_products = (3, 2) if backward else (1, 1)
    flops = 2 * pairs * (key_products * query.dims[-1] + value_products * value_width)
    moved = query.bytes + kv_bytes + query.rows * value_width * query.width
    return Count(query.dtype, flops, moved * (1 + backward))


def _attend(call: Call, mask: _Mask, sequence_axis: int, backward: bool) -> Count:
    query, key, value = call.tensors(least_dims=3)[backward:][:3]
    starts = [t for t in call.tensors(1) if t.dtype == "int32" and len(t.dims) == 1 and t.size > 1]
    if len(query.dims) != len(key.dims) or query.dims[-1] != key.dims[-1]:
        raise ValueError("the keys lie in a cache")
    if len(query.dims) == 3 or (starts and query.dims[0] == 1):
        if key.dims[-2] > query.dims[-2] or _is_paged(call):
            raise ValueError("the keys lie in a cache")
        pairs = query.dims[-2] * _packed_pairs(call, mask, query, key, starts[0].size - 1)
    elif query.dims[0] == key.dims[0]:
        queries, keys = query.dims[sequence_axis], key.dims[sequence_axis]
        pairs = query.rows // queries * mask.pairs(queries, keys)
    else:
        raise ValueError("the keys lie in a cache")
    return _count(query, value.dims[-1], pairs, key.bytes + value.bytes, backward)


def _is_paged(call: Call) -> bool:
    return bool(re.search("paged|batch_prefill|kvcache", call.name, re.I))


def _packed_pairs(call: Call, mask: _Mask, query: Tensor, key: Tensor, sequences: int) -> float:
    """Only the longest length is recorded. Taking the others as equal gives the fewest pairs."""
    totals = query.dims[-3], key.dims[-3]
    recorded = [value for value in call.values() if type(value) is int and value > 0]
    longest = [min(length, total) for length, total in zip(recorded[:2], totals, strict=True)]
    if sequences == 1:
        return mask.pairs(*totals)
    rest = [(total - most) / (sequences - 1) for total, most in zip(totals, longest, strict=True)]
    return mask.pairs(*longest) + (sequences - 1) * mask.pairs(*rest)


def _pytorch(call: Call, sequence_axis: int, causal: int, window: int | None = None) -> Count:
    flag = call.value(causal)
    if flag is None:
        raise LookupError("the mask was not recorded")
    left, right = [*call.values()[window:], None, None][:2] if window else (None, None)
    if "efficient" in call.name:
        left, right = (left - 1 if left else None), None
    left, right = (-1 if size is None else size for size in (left, right))
    mask = _Mask(bool(flag), left, right, from_start="flash" not in call.name and flag != 2)
    return _attend(call, mask, sequence_axis, call.name.endswith("backward"))


def _mask_among_values(call: Call) -> _Mask:
    """FlashAttention and its kin take the causal flag, then the window's two sides."""
    values = call.values()
    if not values:
        raise LookupError("the mask was not recorded")
    flags = [at for at, value in enumerate(values) if type(value) is bool]
    for at in flags:
        after = values[at + 1 : at + 3]
        window = after[0] if after and type(after[0]) is list else after
        if len(window) == 2 and all(type(side) is int for side in window):
            return _Mask(values[at], *window)
    if flags and re.search("flash|fmha|mha_", call.name, re.I):
        return _Mask(values[flags[0]])
    return _Mask(bool(re.search("(?<!non)(?<!non_)causal", call.kernels, re.I)))


def _library(call: Call) -> Count:
    backward = bool(re.search("backward|bwd", call.name, re.I))
    key = call.tensors(least_dims=3)[backward + 1]
    heads_first = not re.search("flash_?attn|aiter::.*mha", call.name, re.I) and (
        len(key.dims) == 4 and key.dims[2] > key.dims[1]
    )
    return _attend(call, _mask_among_values(call), 2 if heads_first else 1, backward)


def _transformer_engine(call: Call) -> Count:
    """Its mask is passed as text, which is not recorded. Only AITER's kernels name theirs."""
    if not re.search(r"causal|fmha_(?:fwd|bwd)_hd\d", call.kernels):
        raise LookupError("the mask was not recorded")
    longest = next(value for value in call.values() if type(value) is int)
    query, key, value = call.tensors(least_dims=3)[:3]
    mask = _Mask("causal" in call.kernels)
    if len(query.dims) == 3:
        return _attend(call, mask, 0, backward=False)
    axis = query.dims[:2].index(longest)
    pairs = query.rows // longest * mask.pairs(longest, key.dims[axis])
    return _count(query, value.dims[-1], pairs, key.bytes + value.bytes, backward=False)


@needs("counterpart")
def _library_backward(call: Call) -> Count:
    """An autograd function's backward is given only the gradient."""
    if call.counterpart is None:
        raise LookupError("the forward call was not recorded")
    forward = _transformer_engine if call.name.startswith("FusedAttn") else _library
    dtype, flops, moved = forward(replace(call.counterpart, kernels=call.kernels))
    return Count(dtype, 2.5 * flops, 2 * moved)


def _request_sums(annotation: str) -> tuple[list[int], list[int]]:
    """Return the sums of q, k, q x q and q x k, for the requests in prefill and in decode."""
    if len(found := _SUMS.findall(annotation)) == 2:
        return [*map(int, found[0])], [*map(int, found[1])]
    if prefill := _PREFILL_SUMS.search(annotation):
        tokens, squares = map(int, prefill.groups())
        return [tokens, tokens, squares, squares], [0] * 4
    if named := {(phase, name): int(n) for phase, name, n in _NAMED_SUM.findall(annotation)}:
        names = ("sq", "sk", "sqsq", "sqsk")
        return [named.get(("c", n), 0) for n in names], [named.get(("g", n), 0) for n in names]
    raise LookupError("the requests' lengths were not recorded")


@needs("requests")
def _paged(call: Call) -> Count:
    prefill, decode = _request_sums(call.requests)
    if re.search("sliding", call.kernels, re.I):
        raise LookupError("the window was not recorded")
    query, *others = (t for t in call.tensors(least_dims=3) if not t.is_index)
    heads, width = query.dims[-2:]
    # An output may stand beside the query. Where the keys have as many heads, either will do.
    key = next((t for t in others if t.dims != query.dims), others[0])
    is_split = len(key.dims) == 5
    kv_heads = key.dims[1] if is_split else min(key.dims[-2], heads)
    if not is_split and key.dims[-1] != width:
        raise ValueError("an unknown layout of the cache")
    if re.search("decode|paged_attention|::pa_", call.name) and decode[0]:
        prefill = [0] * 4
    pairs = heads * (prefill[3] - prefill[2] / 2 + decode[3])
    kv_bytes = 2 * (prefill[1] + decode[1]) * kv_heads * width * min(key.width, query.width)
    return _count(query, width, pairs, kv_bytes, backward=False)


_NAMES = "flash_?attn|flash_attention|fmha|mha_|_fa[234]_C::|sage_?att|attn_fwd|attention_fwd"

# The sequence's axis, and the positions of the causal flag and of the window.
PYTORCH_OPS = {
    "_flash_attention_forward": (1, 8, 11),
    "_flash_attention_backward": (1, 11, 15),
    "_efficient_attention_forward": (1, 9, 13),
    "_efficient_attention_backward": (1, 14, 18),
    "_cudnn_attention_forward": (2, 10, None),
    "_cudnn_attention_backward": (2, 14, None),
    "_scaled_dot_product_flash_attention": (2, 4, None),
    "_scaled_dot_product_flash_attention_backward": (2, 11, None),
    "_scaled_dot_product_flash_attention_for_cpu": (2, 4, None),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (2, 7, None),
    "_scaled_dot_product_efficient_attention": (2, 6, None),
    "_scaled_dot_product_efficient_attention_backward": (2, 11, None),
    "_scaled_dot_product_cudnn_attention": (2, 6, None),
    "_scaled_dot_product_cudnn_attention_backward": (2, 14, None),
}
MODELS: dict[str, Model] = {
    **{
        aten(name): partial(_pytorch, sequence_axis=axis, causal=causal, window=window)
        for name, (axis, causal, window) in PYTORCH_OPS.items()
    },
    "FusedAttnFunc": _transformer_engine,
    r"(?:FlashAttn(?:Varlen)?|FusedAttn)FuncBackward": _library_backward,
    library(_NAMES): _library,
}
PAGED: dict[str, Model] = {
    library(f"{_NAMES}|unified_attention|paged_att|pa_(?:fwd|decode)|(?:extend|decode)_att"): _paged
}
