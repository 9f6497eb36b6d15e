"""Set PyTorch's and Python's global switches for a script that has no flag for them.

LEVER_CUDNN_BENCHMARK=True    time the convolution algorithms, and keep the fastest for each shape
LEVER_CUDNN_ATTENTION=True    prefer cuDNN's attention kernel, where it supports the inputs
LEVER_NO_EMPTY_CACHE=True     make torch.cuda.empty_cache() do nothing
LEVER_GC_THRESHOLD=N          collect garbage after N allocations, and old objects seldom
"""

import gc
import os

import torch
from lever_log import changed, unchanged

if os.environ.get("LEVER_CUDNN_BENCHMARK"):
    torch.backends.cudnn.benchmark = True
    changed("cudnn_benchmark", True)

if os.environ.get("LEVER_CUDNN_ATTENTION"):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    order = ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"]
    # Kept on the module, since the earlier order comes back when this is collected.
    torch.nn.attention.preferred = sdpa_kernel(
        [getattr(SDPBackend, name) for name in order], set_priority=True
    )
    torch.nn.attention.preferred.__enter__()
    changed("cudnn_attention", True)

if os.environ.get("LEVER_NO_EMPTY_CACHE"):

    def keep_cache():
        changed("no_empty_cache", True)

    torch.cuda.empty_cache = keep_cache

if threshold := os.environ.get("LEVER_GC_THRESHOLD"):
    if gc.isenabled():
        gc.set_threshold(int(threshold), 50, 100)
        changed("gc_threshold", threshold)
    else:
        unchanged("garbage collection is off already")
