"""Everything that decides a translation run, read from a TOML file."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from countersynth_training.optimisation import Precision
from countersynth_training.recipes import load_recipe
from napari_countersynth.models.translator import Contrasts, Design

RECIPE_FOLDER = Path(__file__).parent / "recipes"

Head = Literal["rotation", "translation", "scale"]
Misalignment = Literal["none", "slight", "severe"]
_Share = Annotated[float, Field(ge=0, le=1)]


class _Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class Profile(_Section):
    """What a site's data are like."""

    paired: bool = True
    """Whether a patient's contrasts may be compared with each other."""
    registered: bool = True
    """Whether the pairs lie in register. If not, they are compared through a registration network."""
    misalignment: Misalignment = "none"
    """The paper's random moves, added to simulate a hospital whose scans are not aligned."""
    share: PositiveFloat = 1.0
    """Of the patients, where one cohort is split into simulated sites."""

    @property
    def aligned(self) -> bool:
        return self.paired and self.registered and self.misalignment == "none"


class Losses(_Section):
    """The weight of each term."""

    adversarial: NonNegativeFloat = 1.0
    cycle: NonNegativeFloat = 10.0
    correction: NonNegativeFloat = 0.0
    """RegGAN's, between each synthetic image and a real one, whoever's it is."""
    absolute: NonNegativeFloat = 10.0
    """This and the next two compare pairs, at the sites that have them."""
    squared: NonNegativeFloat = 0.0
    structural: NonNegativeFloat = 0.0

    @property
    def needs_pairs(self) -> bool:
        return not (self.adversarial or self.correction)

    @property
    def uses_pairs(self) -> bool:
        return any((self.absolute, self.squared, self.structural))


class AffineLoss(_Section):
    heads: tuple[Head, ...] = ()
    views: Literal[1, 2, 4] = 4
    generator_weight: NonNegativeFloat = 1.0
    discriminator_weight: NonNegativeFloat = 0.5


class Clipping(_Section):
    """How a private site forms each patient's gradient. The budget is the site's own, and in no recipe."""

    norm: PositiveFloat = 1.0
    slices: PositiveInt = 4


class Recipe(_Section):
    name: str
    contrasts: Contrasts
    check_contrast: bool = True
    """Whether to leave out scans that do not look like the contrast in their name."""
    design: Design = Design()
    discriminator_widths: tuple[PositiveInt, ...] = Field((16, 32, 64, 128), min_length=1)
    losses: Losses = Losses()
    affine_loss: AffineLoss = AffineLoss()
    clipping: Clipping = Clipping()
    sites: tuple[Profile, ...] = Field((Profile(),), min_length=1)
    """Used by simulations only."""

    rounds: PositiveInt
    epochs: PositiveFloat
    """How often each patient is drawn in a round, on average."""
    batch: PositiveInt = 4
    """Patients in a step."""
    crop_mm: float = Field(256.0, gt=0, le=512)
    heights: tuple[_Share, _Share] = (0.0, 1.0)
    """Slices are drawn between these two shares of the brain's volume, counted from below."""
    augmentation: _Share = 0.0
    """The probability of each change of pose and appearance."""
    reverse_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a batch that the generators back to the first contrast train on."""
    learning_rate: PositiveFloat = 1e-4
    discriminator_learning_rate: PositiveFloat = 1e-4
    muon: bool = False
    decay: bool = False
    precision: Precision = "auto"
    seed: NonNegativeInt = 0

    training_data: str = ""
    credits: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _has_something_to_learn(self) -> Self:
        if self.affine_loss.heads and not self.losses.adversarial:
            raise ValueError("the affine heads sit on the discriminator, so losses.adversarial must be above 0")
        if self.crop < 2 ** len(self.discriminator_widths):
            raise ValueError(f"crop_mm gives only {self.crop} pixels, too few for the discriminator")
        return self

    @property
    def crop(self) -> int:
        """In pixels."""
        return round(self.crop_mm / self.design.spacing_mm)

    @property
    def fingerprint(self) -> str:
        """Of whatever affects a site's training."""
        settings = self.model_dump_json(exclude={"name", "sites", "training_data", "credits", "limits"})
        return hashlib.sha256(settings.encode()).hexdigest()[:16]


def read_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    return load_recipe(Recipe, RECIPE_FOLDER, source, overrides)
