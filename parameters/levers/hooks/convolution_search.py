"""Let cuDNN or MIOpen time its convolution algorithms, and keep the fastest for each shape."""

import torch

torch.backends.cudnn.benchmark = True
