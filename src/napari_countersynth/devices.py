"""Choose where tensors live."""

import torch

from napari_countersynth.errors import InputError


def available_devices() -> list[str]:
    """Fastest first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return gpus + ["mps:0"] * torch.backends.mps.is_available() + ["cpu"]


def choose_device(device: str | torch.device | None = None) -> torch.device:
    """The device asked for, or else the first of CUDA, MPS and CPU that this machine has."""
    available = available_devices()
    name = available[0] if device is None else str(device).lower()
    if name not in available and f"{name}:0" not in available:
        raise InputError(f"The device '{device}' is not available. This machine has: {', '.join(available)}.")
    return torch.device(name)
