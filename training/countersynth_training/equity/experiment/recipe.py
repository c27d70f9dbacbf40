"""Everything that decides the experiments' results, read from a TOML file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from countersynth_training.optimisation import Precision
from countersynth_training.recipes import load_recipe
from napari_countersynth.imaging.template import Grid

RECIPE_FOLDER = Path(__file__).parent / "recipes"


class _Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    pass


class GeneratorRun(_Section, frozen=True):
    """What `countersynth-train counterfactual` takes as --recipe and --set."""

    recipe: str
    set: tuple[str, ...] = ()


class Predictor(_Section, frozen=True):
    grid: Grid
    widths: tuple[PositiveInt, ...] = Field(min_length=1)
    """The channels of each of the SFCN's blocks."""
    steps: PositiveInt
    """The same for every method, however many scans its epochs hold."""
    batch_size: int = Field(ge=2)
    learning_rate: PositiveFloat
    precision: Precision = "auto"
    augmentation_probability: float = Field(0.2, ge=0, le=1)
    dro_step: PositiveFloat = 0.05
    """How fast group DRO moves weight towards the groups that do worst."""
    dro_l2: NonNegativeFloat = 0.01
    cfnet_weight: NonNegativeFloat = 0.1
    """How much hiding the confounder counts. At 1, with small batches, the network does not learn its task."""

    @model_validator(mode="after")
    def _fits_the_grid(self) -> Self:
        if min(self.grid.shape) < 2 ** len(self.widths):
            raise ValueError("each block halves the grid, which is too small for this many widths")
        return self


class Recipe(_Section, frozen=True):
    age_edges: tuple[float, float]
    """Where the middle-aged and the older groups start."""
    generator_share: float = Field(gt=0, lt=1)
    """How much of the training split the generators take. The predictors have the rest."""
    folds: int = Field(ge=2)
    """Each seed holds out one fold of the predictors' people, to be scored beside the test split."""
    ages_per_group: PositiveInt = 3
    """How many target ages in each age group counterfactuals are made for."""
    generators: dict[Literal["CounterSynth", "LGAN"], GeneratorRun] = Field(min_length=2)
    predictor: Predictor


def read_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    return load_recipe(Recipe, RECIPE_FOLDER, source, overrides)
