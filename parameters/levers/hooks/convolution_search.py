"""Let cuDNN or MIOpen search for convolution algorithms. Catalogs of release 0.1 name this file."""

import torch

torch.backends.cudnn.benchmark = True
