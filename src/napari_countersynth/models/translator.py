"""The generators that turn one contrast into another, and the bundle that stores them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, BaseModel, Field
from torch import Tensor, nn

from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike
from napari_countersynth.models.storage import BaseCard, find_bundle, load_card, load_network, save_bundle
from napari_countersynth.models.unet2d import LightUNet, PaperUNet

LESION_WARNING = "A synthetic contrast can hide a real lesion, or invent one. Never read it in place of a real scan."


def contrast_name(text: str) -> str:
    """One spelling for each contrast: t1, T1w and T1-weighted all become T1, and T2-FLAIR becomes FLAIR."""
    name = re.sub(r"[\s_-]", "", str(text).upper())
    if not re.fullmatch(r"[A-Z][A-Z0-9]{0,15}", name):
        raise InputError(f"'{text}' is not the name of a contrast, such as T1, T2 or FLAIR.")
    name = re.sub(r"^(T1|T2|PD)W(EIGHTED)?$", r"\1", name)
    return {"MPRAGE": "T1", "T2FLAIR": "FLAIR"}.get(name, name)


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("must all differ")
    return names


Contrasts = Annotated[
    tuple[Annotated[str, AfterValidator(contrast_name)], ...],
    Field(min_length=2, max_length=6),
    AfterValidator(_distinct),
]
"""The first is turned into each of the others, and each of them back into it."""


class Design(BaseModel, frozen=True, extra="forbid"):
    """The shape of each generator, and of the axial slabs that it works on."""

    architecture: Literal["light-unet", "paper-unet"] = "light-unet"
    widths: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field((16, 32, 64, 96, 128), min_length=2, max_length=7)
    spacing_mm: float = Field(1.0, ge=0.25, le=16)
    """Of the pixels in each slice."""
    slices: Literal[1, 3, 5, 7] = 5
    """A slab is the slice to translate and its neighbours, which keep one slice in step with the next."""
    gap_mm: float = Field(2.0, gt=0, le=16)
    """Between the slices of a slab."""
    scaling: Literal["volume", "slice"] = "volume"
    """By the brain's median, or as in the paper by each slice's maximum, which leaves stripes."""


class Synthesis(NamedTuple):
    slabs: Tensor
    """(B, slices, H, W), with the brain's median near 1, and 0 outside the brain."""
    uncertainty: Tensor
    """(B, H, W): the absolute error to be expected in the middle slice."""


class Generators(nn.ModuleDict):
    """A U-Net for each source contrast. With two contrasts, these are CycleGAN's two generators."""

    def __init__(self, contrasts: Sequence[str], design: Design) -> None:
        super().__init__()
        self.targets = targets_by_source(contrasts)
        unet = LightUNet if design.architecture == "light-unet" else PaperUNet
        for source, targets in self.targets.items():
            self[source] = network = unet(design.slices, len(targets) * (design.slices + 1), design.widths)
        self.stride = network.stride

    def forward(self, source: str, slabs: Tensor) -> dict[str, Synthesis]:
        """Each target's version of `slabs` (B, slices, H, W), which are 0 outside the brain and positive in it."""
        unet, (height, width) = self[source], slabs.shape[2:]
        brain = slabs > 0
        # Two strides at least, because instance normalisation needs more than one pixel.
        rows, columns = (max(-size % self.stride, 2 * self.stride - size) for size in (height, width))
        outputs = unet(2 * F.pad(slabs, (0, columns, 0, rows)) - 1.5)[..., :height, :width].float()
        by_target = outputs.chunk(len(self.targets[source]), dim=1)
        return {
            target: Synthesis(
                (F.softplus(its[:, :-1] + 1, beta=5) + 1e-3) * brain,
                (F.softplus(its[:, -1] - 1.5) + 1e-3) * middle(brain),
            )
            for target, its in zip(self.targets[source], by_target, strict=True)
        }


def targets_by_source(contrasts: Sequence[str]) -> dict[str, tuple[str, ...]]:
    hub, *others = contrasts
    return {hub: tuple(others)} | dict.fromkeys(others, (hub,))


def middle(slabs: Tensor) -> Tensor:
    return slabs[:, slabs.shape[1] // 2]


class Guarantee(BaseModel, frozen=True, extra="forbid"):
    """(ε, δ)-differential privacy for each patient."""

    epsilon: float = Field(8.0, gt=0, allow_inf_nan=False)
    delta: float = Field(1e-5, gt=0, lt=1)


class TranslationCard(BaseCard):
    TASK: ClassVar[str] = "translation"

    task: str = TASK
    contrasts: Contrasts
    design: Design
    field_mm: float = Field(0, ge=0, le=512)
    """The side of the squares that it trained on. A smaller slice is surrounded with background to match."""
    guarantee: Guarantee | None = None
    """The weakest among the sites, where all of them trained privately."""
    has_uncertainty: bool = False
    """It is learned from pairs, so a model trained without them has none."""

    @property
    def directions(self) -> list[tuple[str, str]]:
        return [(source, target) for source, its in targets_by_source(self.contrasts).items() for target in its]


@dataclass(frozen=True, eq=False)
class Translator:
    card: TranslationCard
    generators: Generators

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        save_bundle(folder, self.card, self.generators, overwrite=overwrite)


def load_translator(source: Translator | PathLike) -> Translator:
    """Open the translation bundle at a path: its folder, or either file in it."""
    if isinstance(source, Translator):
        return source
    folder = find_bundle(source)
    card = load_card(folder, TranslationCard)
    generators = load_network(folder, card, lambda: Generators(card.contrasts, card.design))
    return Translator(card, generators.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
