"""Training samples per second, loading and augmentation included, beside the paper's design in plain MONAI.

python benchmarks/training.py COHORT [--device cuda] [--side 128]
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from monai import transforms
from monai.networks.blocks import Convolution
from timing import PapersDesign, row, start_table

from countersynth_training.cohorts.cache import Cohort
from countersynth_training.counterfactual.recipe import read_recipe
from countersynth_training.counterfactual.trainer import Trainer
from napari_countersynth.devices import choose_device

STEPS = 8  # a whole cycle of the shipped recipe's lazy R1


def samples_per_second(step: Callable[[int], object]) -> float:
    step(STEPS)
    start = time.perf_counter()
    for index in range(STEPS):
        step(index)
    return STEPS / (time.perf_counter() - start)


def plain_monai(image: torch.Tensor) -> Callable[[int], float]:
    """The paper's objective on an image that is already on the device.

    MONAI's augmentations pass no gradient, so the generator's own pass goes without them, which flatters it.
    """
    generator = PapersDesign().to(image.device)
    widths = itertools.pairwise((1, 16, 32, 64, 128, 256))
    blocks = [(Convolution(3, a, b, act="leakyrelu", norm=None), torch.nn.MaxPool3d(2)) for a, b in widths]
    head = (torch.nn.Conv3d(256, 3, 1), torch.nn.AdaptiveAvgPool3d(1), torch.nn.Flatten(0))
    discriminator = torch.nn.Sequential(*itertools.chain(*blocks), *head).to(image.device)
    augment = transforms.Compose(
        [
            transforms.RandAffine(0.8, rotate_range=0.05, scale_range=0.03, device=image.device),
            transforms.Rand3DElastic((5, 7), (50, 100), 0.8, device=image.device),
            transforms.RandHistogramShift(prob=0.8),
            transforms.RandAdjustContrast(0.8),
            transforms.RandGaussianNoise(0.8),
        ]
    ).set_random_state(0)
    optimisers = [torch.optim.Adam(network.parameters(), 1e-5) for network in (generator, discriminator)]

    def update(optimiser: torch.optim.Optimizer, loss: torch.Tensor) -> float:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    def step(_: int) -> float:
        fake, velocity = generator(image, 0.5)
        real, seen = (augment(each[0].detach()).as_tensor()[None] for each in (image, fake))
        on_real, on_fake = discriminator.requires_grad_()(real.requires_grad_()), discriminator(seen)
        r1 = torch.autograd.grad(on_real[0], real, create_graph=True)[0].square().sum()
        update(optimisers[1], F.softplus(-on_real[0]) + F.softplus(on_fake[0]) + on_real[1:].square().sum() + r1)
        judged = discriminator.requires_grad_(False)(fake)
        smoothness = sum(velocity.diff(dim=axis).square().mean() for axis in (2, 3, 4))
        return update(optimisers[0], F.softplus(-judged[0]) + judged[1:].square().sum() + smoothness)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--side", type=int, default=96, help="voxels along each side of the grid")
    options = parser.parse_args()
    device, cohort = choose_device(options.device), Cohort(options.cohort)
    grid = f"grid={{shape={[options.side] * 3}, spacing_mm={202 / options.side}}}"
    start_table(device)
    for name in ("plain MONAI", "paper", "anatomical"):
        recipe = read_recipe("paper" if name == "plain MONAI" else name, [grid, "batch_size=1", "adversarial.start=0"])
        trainer = Trainer(cohort, recipe.fitted_to(cohort), device)
        if name == "plain MONAI":
            baseline = samples_per_second(plain_monai(trainer.training[0].image[None].to(device)))
            row(f"the paper's design in plain MONAI, {options.side}³", f"{baseline:.3g} samples/s")
        else:
            rate = samples_per_second(lambda index, trainer=trainer: trainer.step(index, [trainer.training[index]]))
            row(f"the `{name}` recipe, every term on", f"{rate:.3g} samples/s", f"{rate / baseline:.1f}× as fast")


if __name__ == "__main__":
    main()
