"""GPUs and the nodes around them."""

from leverbook.hardware.peaks import GPUS, Gpu, chosen_gpu, gpu_named, identify_gpu

__all__ = ["GPUS", "Gpu", "chosen_gpu", "gpu_named", "identify_gpu"]
