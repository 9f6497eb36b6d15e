"""Megatron's two small languages for layers. Megatron evaluates the first as Python; we do not."""

from __future__ import annotations

import ast
import re

from leverbook.errors import InputError
from leverbook.planning.shapes import MAX_LAYERS

_REPEATED = re.compile(r"(?:\(([^()]*)\)|([EtmL]))\*(\d{1,4})")


def layer_flags(text: str, layers: int, source: str, key: str) -> list[bool]:
    """Read a list such as `[0]*3+[1]*58`, or a step.

    A step of experts marks the first layer of each group. Any other step marks all but the last.
    """
    try:
        pattern = _evaluated(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pattern = []
    if isinstance(pattern, int) and pattern > 0:
        places = [layer % pattern for layer in range(min(layers, MAX_LAYERS))]
        return [place == 0 if key == "moe_layer_freq" else place < pattern - 1 for place in places]
    if isinstance(pattern, int) or len(pattern) != layers:
        raise InputError(
            f"{source}: {key} is {text!r:.60}; give a step, or a 0 or 1 for each of the "
            f"{layers} layers, as in ([0]*1+[1]*{layers - 1})."
        )
    return [bool(flag) for flag in pattern]


def _evaluated(node: ast.expr) -> int | list[int]:
    match node:
        case ast.Constant(int() | str() as number):
            return int(number)
        case ast.List(items):
            flags = [_evaluated(item) for item in items]
            return [flag for flag in flags if isinstance(flag, int)]
        case ast.BinOp(left, operator, right):
            match _evaluated(left), operator, _evaluated(right):
                case list(first), ast.Add(), list(second):
                    return first + second
                case (list(part), ast.Mult(), int(n)) | (int(n), ast.Mult(), list(part)):
                    if n <= MAX_LAYERS and n * len(part) <= MAX_LAYERS:
                        return part * n
    raise ValueError


def layers_by_chunk(text: str, source: str) -> list[int]:
    """Count the transformer layers in each chunk of a layout such as `Et*3|(tt|)*29,m|L`."""
    spelt, repeats = re.sub(r"[,\s\\]", "", text), 1
    while repeats and len(spelt) < 4 * MAX_LAYERS:
        spelt, repeats = _REPEATED.subn(lambda m: (m[1] or m[2] or "") * int(m[3]), spelt, count=1)
    if not re.fullmatch(r"[EtmL|]+", spelt):
        raise InputError(
            f"{source}: pipeline_model_parallel_layout is {text!r:.60}; write it as Et*3|tttt|ttL."
        )
    return [chunk.count("t") for chunk in spelt.split("|")]
