"""One cohort and recipe, and the trials that can be run on them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from countersynth_training.cohorts.cache import Cohort
from countersynth_training.equity.experiment.bank import Bank
from countersynth_training.equity.experiment.designs import DESIGNS, Case, Design, Method
from countersynth_training.equity.experiment.learning import Learner
from countersynth_training.equity.experiment.recipe import Recipe
from countersynth_training.equity.experiment.roles import Roles
from napari_countersynth.errors import InputError
from napari_countersynth.files import staged_file


@dataclass(frozen=True)
class Trial:
    """The training of one predictor."""

    design: str
    percent: int
    seed: int
    method: Method


class Outcome(BaseModel):
    format_version: int = 1
    trained_on: list[str]
    scored: list[str]
    outputs: list[float]
    """For each of `scored`: years, or the logit of being male or of a high load."""


class Study:
    def __init__(self, cohort: Cohort, recipe: Recipe, out: Path) -> None:
        self.cohort, self.recipe, self.out = cohort, recipe, out
        self.roles = Roles.of(cohort, recipe.generator_share)
        ages = [person.age for person in self.roles.generators]
        self.bank = Bank(cohort, recipe, out, (min(ages), max(ages)))

    def trials(self, designs: Sequence[str], percents: Sequence[int], seeds: Iterable[int]) -> list[Trial]:
        for name in set(designs) - DESIGNS.keys():
            raise InputError(f"There is no design '{name}'. There are: {', '.join(DESIGNS)}.")
        return [
            Trial(name, percent, seed, method)
            for seed in seeds
            for name in dict.fromkeys(designs)
            for percent in dict.fromkeys(percents)
            for method in DESIGNS[name].methods
        ]

    def cases(self, trial: Trial) -> tuple[list[Case], list[Case]]:
        """Whom a trial trains on, and whom it is scored on. All the methods of one seed get the same."""
        design = DESIGNS[trial.design]
        training, scored = self.roles.fold(trial.seed, self.recipe.folds)
        if empty := set(self.subgroups(design)) - {self.subgroup(design, p.age, p.sex) for p in scored}:
            raise InputError(
                f"{design.title}: nobody who is scored is in the group '{min(empty)}'. Add people, or change age_edges."
            )
        rng = np.random.default_rng(trial.seed)
        return design.training(training, trial.percent, self.bank.age_groups, rng), design.scored(scored)

    def subgroups(self, design: Design) -> list[str]:
        """In order of age, and then of sex."""
        return list(dict.fromkeys(self.subgroup(design, ages[0], sex) for ages in self.bank.ages for sex in "FM"))

    def subgroup(self, design: Design, age: float, sex: str) -> str:
        names = {"age": f"age {self.bank.age_groups.name(age)}", "sex": {"F": "women", "M": "men"}[sex]}
        return ", ".join(names[attribute] for attribute in design.attributes)

    def path(self, trial: Trial) -> Path:
        method = trial.method.name.lower().replace(" + ", "-")
        return self.out / "predictions" / trial.design / str(trial.percent) / f"seed-{trial.seed}-{method}.json"

    def run(self, trial: Trial, device: torch.device) -> None:
        training, scored = self.cases(trial)
        learner = Learner(self.bank, DESIGNS[trial.design], trial.method, training, trial.seed, device)
        outputs = learner.fit().predict(scored)
        if not np.isfinite(outputs).all():
            raise InputError(f"{trial.method.name} diverged on {trial.design}. Try a lower predictor.learning_rate.")
        trained_on, names = ([case.person.record.person for case in cases] for cases in (training, scored))
        with staged_file(self.path(trial), overwrite=True) as scratch:
            scratch.write_text(Outcome(trained_on=trained_on, scored=names, outputs=outputs).model_dump_json(), "utf-8")

    def outcome(self, trial: Trial) -> Outcome:
        try:
            return Outcome.model_validate_json(self.path(trial).read_bytes())
        except ValueError as error:
            raise InputError(f"{self.path(trial)} is damaged. Delete it, and it is made again.") from error
