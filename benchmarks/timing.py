"""What the benchmarks share: a clock, a table, and MONAI's baselines."""

import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks.blocks import DVF2DDF, Warp
from monai.networks.nets import VoxelMorphUNet

warnings.filterwarnings("ignore", message="monai.networks.blocks.Warp")


def median_ms(work: Callable[..., object], inputs: Iterable[object]) -> float:
    """The first input only warms up."""
    times = []
    for value in inputs:
        start = time.perf_counter()
        work(value)
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def start_table(device: torch.device) -> None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| what | measured | comparison |\n| --- | --- | --- |")


def row(what: str, measured: str, comparison: str = "") -> None:
    print(f"| {what} | {measured} | {comparison} |", flush=True)


class MonaiWarp(torch.nn.Module):
    """DVF2DDF(7) on a half-resolution velocity, trilinear upsampling, then Warp."""

    def __init__(self) -> None:
        super().__init__()
        self.integrate, self.warp = DVF2DDF(7), Warp()

    def forward(self, image: torch.Tensor, velocity: torch.Tensor) -> torch.Tensor:
        displacement = 2 * F.interpolate(self.integrate(velocity), image.shape[2:], mode="trilinear")
        return self.warp(image, displacement)


def monai_warp_ms(voxels: np.ndarray, device: torch.device) -> float:
    image = torch.tensor(voxels, device=device).contiguous()[None, None]
    velocity, warp = torch.randn(1, 3, *(size // 2 for size in voxels.shape), device=device) / 4, MonaiWarp()
    return median_ms(lambda _: warp(image, velocity), range(8))


class PapersDesign(torch.nn.Module):
    """A U-Net pass and MONAI's warp for each target."""

    def __init__(self) -> None:
        super().__init__()
        self.unet, self.warp = VoxelMorphUNet(3, 2, 32, (16, 32, 32, 32, 32, 32), (16, 16)), MonaiWarp()

    def forward(self, image: torch.Tensor, label: float) -> tuple[torch.Tensor, torch.Tensor]:
        velocity = F.avg_pool3d(self.unet(torch.cat([image, torch.full_like(image, label)], dim=1)), 2)
        return self.warp(image, velocity), velocity
