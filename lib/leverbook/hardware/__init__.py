"""GPUs and the nodes around them."""

from leverbook.hardware.amd_smi import MODES
from leverbook.hardware.peaks import GPUS, Gpu, chosen_gpu, gpu_named, identify_gpu

__all__ = ["GPUS", "MODES", "Gpu", "chosen_gpu", "gpu_named", "identify_gpu"]
