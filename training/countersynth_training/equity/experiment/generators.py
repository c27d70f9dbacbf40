"""The age-only and sex-only generators, which never see a predictor's people."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from countersynth_training.cohorts.cache import Cohort
from countersynth_training.counterfactual.recipe import read_recipe
from countersynth_training.counterfactual.trainer import train
from countersynth_training.equity.experiment.recipe import GeneratorRun
from countersynth_training.equity.experiment.roles import Person

CONDITIONS = ("age", "sex")


def run_folder(out: Path, kind: str, condition: str) -> Path:
    return out / "generators" / f"{kind.lower()}-{condition}"


def generator_training(
    cohort: Cohort, people: Sequence[Person], run: GeneratorRun, condition: str, folder: Path, device: str | None
) -> Callable[[], Path]:
    """Check the recipe now, and give the work: train on `people` or resume, and keep the best on the val split."""
    theirs = copy.copy(cohort)
    records = [person.record for person in people] + cohort.split("val")
    theirs.index = cohort.index.model_copy(update={"records": records})
    recipe = read_recipe(run.recipe, [*run.set, f"name='{folder.name}'"]).fitted_to(theirs, [condition])
    return partial(train, theirs, recipe, folder, device=device)
