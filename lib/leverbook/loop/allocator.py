"""PyTorch's allocator takes all its options in one variable, so a lever's are merged into it."""

from __future__ import annotations

import re
from collections.abc import Mapping

# In the order in which current releases look for them. Other releases have other orders.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# A value may be a list in brackets, with commas of its own.
_OPTION = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")


def options(text: str | None) -> dict[str, str]:
    """Return each `name:value` of a variable, by its name."""
    return {one.partition(":")[0]: one for one in _OPTION.findall((text or "").replace(" ", ""))}


def merged(own: Mapping[str, str | None], added: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return `added`, with its allocator options laid over those that `own` has.

    Only one of the variables is read, so each that is in use gets the whole list.
    """
    if not (named := [name for name in VARIABLES if added.get(name)]):
        return dict(added)
    in_use = [name for name in VARIABLES if own.get(name)]
    together = options(own[in_use[0]]) if in_use else {}
    for name in named:
        together |= options(added[name])
    return {**added, **dict.fromkeys([*named, *in_use], ",".join(together.values()))}
