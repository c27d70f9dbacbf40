"""How close a synthetic contrast is to the real one, inside the brain."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from napari_countersynth.fields.sampling import along_axis

_WINDOW = 7


@dataclass(frozen=True)
class Scores:
    psnr_db: float
    ssim: float
    mae: float
    """As a share of the real scan's range."""

    def __str__(self) -> str:
        return f"PSNR {self.psnr_db:.1f} dB, SSIM {self.ssim:.3f}, MAE {self.mae:.3f}"


def in_brain_scores(synthetic: Tensor, real: Tensor, brain: Tensor, within: Tensor | None = None) -> Scores:
    """Each image is scaled to a median of 1 in `brain`, and the range is the real one's 99.9th percentile there.

    The scores are averaged over `within`, or else the whole brain.
    """
    synthetic, real = (image * brain / image[brain].median() for image in (synthetic, real))
    extent = intensity_range(real[brain])
    where = brain if within is None else brain & within
    error = (synthetic - real)[where] / extent
    return Scores(
        psnr_db=float(-10 * error.square().mean().log10()),
        ssim=float(local_ssim(synthetic, real, extent, real.ndim)[where].mean()),
        mae=float(error.abs().mean()),
    )


def intensity_range(values: Tensor) -> float:
    return float(values.kthvalue(math.ceil(0.999 * len(values))).values)


def local_ssim(first: Tensor, second: Tensor, extent: float | Tensor, dimensions: int) -> Tensor:
    """The structural similarity in a window of 7 about each voxel, over the last `dimensions` axes."""
    moments = torch.stack([first, second, first * first + second * second, first * second])
    for axis in range(-dimensions, 0):
        index = torch.arange(moments.shape[axis], device=moments.device)
        window = ((index[:, None] - index).abs() <= _WINDOW // 2).to(moments.dtype)
        moments = along_axis(window / window.sum(1, keepdim=True), moments, axis)
    first, second, squares, product = moments
    unbiased = _WINDOW**dimensions / (_WINDOW**dimensions - 1)
    power, overlap = first * first + second * second, first * second
    level, structure = (0.01 * extent) ** 2, (0.03 * extent) ** 2
    return ((2 * overlap + level) * (2 * unbiased * (product - overlap) + structure)) / (
        (power + level) * (unbiased * (squares - power) + structure)
    )
