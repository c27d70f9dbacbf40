"""Choose where tensors live."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from napari_countersynth.errors import InputError, is_gpu_full

CPU = torch.device("cpu")

Result = TypeVar("Result")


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


def on_device_or_cpu(work: Callable[[torch.device], Result], device: torch.device) -> Result:
    return unless_gpu_full(lambda: work(device), lambda: work(CPU))


def unless_gpu_full(work: Callable[[], Result], on_cpu: Callable[[], Result]) -> Result:
    try:
        return work()
    except RuntimeError as error:
        if not is_gpu_full(error):
            raise
    # Only here, where the traceback no longer holds the failed attempt's tensors.
    logging.getLogger(__name__).warning("The GPU ran out of memory, so this work moves to the CPU.")
    return on_cpu()


def exact_convolutions() -> AbstractContextManager[None]:
    """CUDA would otherwise round them to 10 bits, and disagree with a CPU."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
