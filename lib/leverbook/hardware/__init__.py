"""GPUs and the nodes around them."""

from leverbook.hardware.amd_smi import MODES, AmdSmiError, card_address, parse_devices
from leverbook.hardware.peaks import GPUS, Gpu, chosen_gpu, gpu_named, identify_gpu

__all__ = [
    "GPUS",
    "MODES",
    "AmdSmiError",
    "Gpu",
    "card_address",
    "chosen_gpu",
    "gpu_named",
    "identify_gpu",
    "parse_devices",
]
