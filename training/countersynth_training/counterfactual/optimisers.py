"""The optimisers of both networks, stepped and stored as one."""

import math

import torch
from torch import Tensor, nn

from countersynth_training.counterfactual.objective import Objective

_WARM_UP_SHARE = 0.02


class Optimisers:
    """Adam with L2 on all but biases, as in the paper, and optionally Muon for the generator's convolutions."""

    def __init__(self, objective: Objective) -> None:
        self._recipe = recipe = objective.recipe
        self._networks = objective
        kernels = [p for p in objective.generator.parameters() if recipe.muon and p.ndim == 5 and p.shape[1] > 3]
        # Muon takes only matrices, so it is given each kernel's memory viewed as one.
        self._matrices = {kernel: _as_matrix(kernel.data) for kernel in kernels}
        groups = []
        for network in (objective.generator, objective.discriminator):
            for is_bias in (False, True):
                members = [p for p in network.parameters() if (p.ndim == 1) == is_bias and p not in self._matrices]
                groups.append({"params": members, "weight_decay": 0.0 if is_bias else recipe.weight_decay})
        rate = recipe.adversarial.learning_rate if recipe.adversarial else 0.0
        self.members: list[torch.optim.Optimizer] = [
            torch.optim.Adam(groups, rate, (0.9 if recipe.anatomy else 0.5, 0.99))
        ]
        if kernels:
            self.members.append(
                torch.optim.Muon(self._matrices.values(), weight_decay=0.03, adjust_lr_fn="match_rms_adamw")
            )

    def step(self, done: float) -> None:
        """Apply and clear the gradients, when this share of the run is `done`."""
        adam, *muon = self.members
        factor = min(done / _WARM_UP_SHARE, 1) * (1 + math.cos(math.pi * done)) / 2 if self._recipe.decay else 1
        for group in (*adam.param_groups[:2], *(optimiser.param_groups[0] for optimiser in muon)):
            group["lr"] = factor * self._recipe.learning_rate
        for kernel, matrix in self._matrices.items():
            matrix.grad = None if kernel.grad is None else _as_matrix(kernel.grad)
        for optimiser in self.members:
            optimiser.step()
        self._networks.zero_grad()


def to_channels_last(network: nn.Module) -> None:
    """The layout in which 3D convolutions run fastest. `Optimisers` relies on it."""
    for module in network.modules():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).view(len(kernel), -1)
