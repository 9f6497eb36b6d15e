"""Which rank this process is, and which GPU it uses. Nothing here relies on how it was started."""

from __future__ import annotations

import os
import sys
from typing import Any

# The variables that hold a process's rank, the number of ranks and its rank on the node.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    # Lightning's own children.
    ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    # A batch script has SLURM_PROCID too, and only srun sets the step's size.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)


def process_group() -> Any:
    """Return torch.distributed if this process has joined a group, or else None."""
    distributed = sys.modules.get("torch.distributed")
    is_initialized = getattr(distributed, "is_initialized", None)
    return distributed if is_initialized and is_initialized() else None


def placement() -> tuple[int, int, int | None]:
    """Return this process's rank, the number of ranks, and its rank on the node if known."""
    rank, world, local = 0, 1, None
    for names in _LAUNCHERS:
        texts = [os.environ.get(name, "") for name in names]
        if texts[0].isdigit() and texts[1].isdigit():
            rank, world = int(texts[0]), int(texts[1])
            local = int(texts[2]) if texts[2].isdigit() else None
            break
    group = process_group()
    # Ranks that each make a group of one are still the launcher's ranks.
    if group and group.get_world_size() > 1:
        rank, world = group.get_rank(), group.get_world_size()
    return rank, world, 0 if world == 1 else local


def current_rank() -> int:
    return placement()[0]


def working_gpu(cuda: Any) -> int:
    """Return the GPU that holds the most: a script may use `cuda:1` and never make it current."""
    return max([cuda.current_device(), *range(cuda.device_count())], key=cuda.memory_allocated)


def describe_gpu(cuda: Any) -> dict[str, Any]:
    index: Any = working_gpu(cuda)
    device, address = cuda.get_device_properties(index), None
    if hasattr(device, "pci_bus_id"):
        address = f"{device.pci_domain_id:04x}:{device.pci_bus_id:02x}:{device.pci_device_id:02x}"
    # HIP's mask picks among the devices that ROCr's mask leaves.
    runtime_mask = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    driver_mask = os.environ.get("ROCR_VISIBLE_DEVICES")
    for mask in filter(None, [runtime_mask, driver_mask != runtime_mask and driver_mask]):
        entries = str(mask).split(",")
        is_known = index is not None and index < len(entries) and entries[index].isdigit()
        index = int(entries[index]) if is_known else None
    return {"gpu": index, "gpu_name": device.name, "gpu_pci": address}
