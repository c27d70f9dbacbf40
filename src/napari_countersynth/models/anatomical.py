"""The shipped generator: it decides where volume is gained and lost, and the velocity follows from that."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from napari_countersynth.fields.calculus import blur, potential_flow
from napari_countersynth.fields.sampling import resize
from napari_countersynth.imaging.normalisation import head_mask
from napari_countersynth.imaging.template import Grid, template_on
from napari_countersynth.models.conditions import Condition
from napari_countersynth.models.generator import Generator, Prediction, half_shape
from napari_countersynth.models.unet import UNet

REGIONS = (
    "outside",
    "csf",
    "lateral ventricles",
    "temporal horns",
    "third ventricle",
    "fourth ventricle",
    "thalamus",
    "hippocampus",
    "other deep grey",
    "cortex",
    "white matter",
    "brainstem",
    "cerebellum",
    "lesion",
)
_FEATURES = 16
_CSF = REGIONS.index("csf")
_SURELY_INSIDE_MM = 10.0


class AnatomicalUNet(Generator):
    """A U-Net whose last layer turns rates of volume change into a velocity, by solving Poisson's equation.

    A growing ventricle must push tissue that lies centimetres away without squashing it. A convolution learns
    that slowly, and the solver gives it exactly. A learned gate stops the flow at the inner skull.
    """

    def __init__(self, grid: Grid, conditions: Sequence[Condition]) -> None:
        super().__init__(grid, conditions)
        self.unet = UNet(1, (_FEATURES, 32, 48, 64))
        self.segment = nn.Linear(_FEATURES, len(REGIONS) + 1)
        # A flow fills faster than it empties, so the rates depend on where the person starts from.
        self.region_rates = nn.Linear(self.field_count, self.field_count * len(REGIONS))
        self.dark_rates = nn.Linear(self.field_count, self.field_count * len(REGIONS))
        self.valley_rates = nn.Linear(self.field_count, self.field_count * len(REGIONS))
        self.feature_rates = nn.Linear(self.field_count, self.field_count * _FEATURES)
        for head in (self.region_rates, self.dark_rates, self.valley_rates, self.feature_rates):
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)
        # Changes of shape at constant volume have no sources, and come from the population's field.
        self.population: Tensor
        self.register_buffer("population", torch.zeros(self.field_count, 3, *half_shape(grid)))

    def forward(self, images: Tensor, own: Tensor, targets: Tensor) -> Prediction:
        weights = targets - own[:, None]

        def rates(head: nn.Linear, scale: float) -> Tensor:
            """What each input of `head` adds to the rate of volume change, for each target."""
            return weights @ (scale * head(own - 0.5)).unflatten(1, (self.field_count, -1))

        # One product serves every head, because passes over full-resolution features are the main cost.
        heads = torch.cat([self.segment.weight.expand(len(own), -1, -1), rates(self.feature_rates, 0.03)], dim=1)
        outputs = (heads @ self.unet(images).flatten(2)).unflatten(2, self.grid.shape)
        with torch.autocast(images.device.type, enabled=False):
            regions, mobile, sources = outputs.float().split([len(REGIONS), 1, targets.shape[1]], dim=1)
            bias = self.segment.bias[:, None, None, None]
            # Deep in the template's brain, even a huge black ventricle cannot be air.
            depth = (-template_on(self.grid).outside_mm - _SURELY_INSIDE_MM).clamp(0, 15).to(images.device)
            regions, mobile = regions + bias[:-1], 3 * (mobile + bias[-1]) + depth
            regions[:, 0] -= depth
            # Each region has a rate of its own, one for its dark parts, and one for thin dark lines such as sulci.
            by_region = torch.cat(
                [rates(self.region_rates, 1), rates(self.dark_rates, 2), rates(self.valley_rates, 2)], 1
            )
            shares = regions.detach().softmax(1)
            everywhere, dark, valleys = (by_region @ shares.flatten(2)).unflatten(2, self.grid.shape).chunk(3, dim=1)
            sources = sources + everywhere + dark * (2 * (0.8 - images)).clamp(0, 1)
            sources = sources + valleys * (10 * (blur(images, 0.9) - images)).tanh()
            return Prediction(self._velocity(sources, shares[:, _CSF, None], mobile, weights), regions, mobile[:, 0])

    def _velocity(self, sources: Tensor, csf: Tensor, mobile: Tensor, weights: Tensor) -> Tensor:
        # Exactly zero where the network is sure, so that skull and scalp keep their very values.
        gate = ((mobile.sigmoid() - 0.05) / 0.95).clamp(min=0) * head_mask(self.grid).to(mobile.device)
        depth = (2 * blur(gate.detach(), 3 / self.grid.spacing_mm) - 1).clamp(min=0)
        # The skull's volume is fixed, so CSF makes up for whatever the brain gains or loses, most of all in sulci.
        sources, slack = sources * gate, (csf + 0.002) * gate.detach() * (0.2 + depth**2)
        volume = (2, 3, 4)
        sources = sources - slack * (sources.sum(volume, keepdim=True) / (slack.sum(volume, keepdim=True) + 1))
        velocity = potential_flow(sources * self.grid.spacing_mm)
        shared = resize(torch.tensordot(weights, self.population, dims=1), self.grid.shape)
        return torch.addcmul(velocity, shared, depth[:, None]) * gate[:, None]
