"""What every trainer's steps share."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

Precision = Literal["auto", "bfloat16", "float32"]

_WARM_UP_SHARE = 0.02


class KernelMuon(torch.optim.Muon):
    """Muon for convolutions. It takes only matrices, so it is given each kernel's memory viewed as one."""

    def __init__(self, kernels: Iterable[Tensor]) -> None:
        self._matrices = {kernel: _as_matrix(kernel.data) for kernel in kernels}
        super().__init__(self._matrices.values(), weight_decay=0.03, adjust_lr_fn="match_rms_adamw")

    def step(self, closure: Any = None) -> Any:
        for kernel, matrix in self._matrices.items():
            matrix.grad = None if kernel.grad is None else kernel.grad.movedim(1, -1).reshape(matrix.shape)
        super().step()


def wide_kernels(parameters: Iterable[Tensor], least_channels: int = 16) -> dict[Tensor, None]:
    """Those that suit Muon, as an ordered set. A first or last layer has too few channels."""
    return dict.fromkeys(p for p in parameters if p.ndim >= 4 and min(p.shape[:2]) >= least_channels)


def to_channels_last(network: nn.Module) -> None:
    """The layout in which convolutions run fastest. `KernelMuon` relies on it."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Conv3d | nn.ConvTranspose3d):
            layout = torch.channels_last if module.weight.ndim == 4 else torch.channels_last_3d
            module.weight.data = module.weight.data.contiguous(memory_format=layout)


def rate_factor(done: float) -> float:
    """A short warm-up and a cosine decay, when this share of the run is `done`."""
    return min(done / _WARM_UP_SHARE, 1) * (1 + math.cos(math.pi * done)) / 2


def autocast(precision: Precision, device: torch.device) -> torch.autocast:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, precision == "bfloat16" or (precision == "auto" and native))


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).view(len(kernel), -1)
