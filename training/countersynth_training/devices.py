"""Choose where training and evaluation run."""

import torch

from napari_countersynth.devices import choose_device


def training_device(device: str | None) -> torch.device:
    """CUDA or the CPU, unless another is asked for. MPS lacks the float64 that the losses draw their samples in."""
    return choose_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
