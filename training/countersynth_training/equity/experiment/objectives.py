"""The losses that the predictors are trained with."""

import torch
from torch import Tensor, nn


class GroupDRO:
    """Sagawa et al. (2020), as the paper uses it: each step shifts weight towards the groups with the highest loss."""

    def __init__(self, groups: int, step: float, device: torch.device) -> None:
        self.step, self.log_weights = step, torch.zeros(groups, device=device)

    def __call__(self, losses: Tensor, groups: Tensor) -> Tensor:
        members = nn.functional.one_hot(groups, len(self.log_weights)).float()
        by_group = losses @ members / members.sum(0).clamp(min=1)
        self.log_weights += self.step * by_group.detach()
        return self.log_weights.softmax(0) @ by_group


class ConfounderAdversary(nn.Module):
    """CF-Net, after Zhao et al. (2020). It learns to read a confounder from the features, which learn to hide it."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.reader = nn.Sequential(nn.Linear(features, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, features: Tensor, confounder: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The reader's loss, and the features'. Each reaches only its own side."""
        frozen = {name: parameter.detach() for name, parameter in self.reader.named_parameters()}
        hidden = torch.func.functional_call(self.reader, frozen, features)
        return (
            -_squared_correlation(self.reader(features.detach())[:, 0], confounder, labels),
            _squared_correlation(hidden[:, 0], confounder, labels),
        )


def _squared_correlation(first: Tensor, second: Tensor, labels: Tensor) -> Tensor:
    """Within each class, so that the features may keep what the confounder shares with the label."""
    alike = (labels[:, None] == labels).float()
    first, second = (values - alike @ values / alike.sum(1) for values in (first, second))
    return nn.functional.cosine_similarity(first, second, dim=0, eps=1e-4).square()
