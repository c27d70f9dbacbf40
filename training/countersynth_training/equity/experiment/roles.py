"""Who trains the generators, who trains the predictors, and who is only scored."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from countersynth_training.cohorts.cache import Cohort, Record
from napari_countersynth.errors import InputError
from napari_countersynth.models.conditions import AGE, SEX


@dataclass(frozen=True)
class Person:
    record: Record
    age: float
    sex: str


@dataclass(frozen=True)
class Roles:
    """Nobody has two of these."""

    generators: list[Person]
    pool: list[Person]
    """The rest of the training split."""
    test: list[Person]

    @classmethod
    def of(cls, cohort: Cohort, generator_share: float) -> "Roles":
        training = people_in(cohort, "train")
        taken = _matched_pairs(training, round(generator_share * len(training) / 2))
        return cls(taken, [person for person in training if person not in taken], people_in(cohort, "test"))

    def fold(self, seed: int, folds: int) -> tuple[list[Person], list[Person]]:
        """Whom a seed may train on, and whom it is scored on. Any `folds` seeds in a row from 0 score everyone."""
        cycle, fold = divmod(seed, folds)
        rng = np.random.default_rng(cycle)
        ranked = sorted(self.pool, key=lambda person: (person.sex, person.age))
        # Neighbours in sex and age go to different folds, so each fold is like the whole.
        dealt = np.concatenate([rng.permutation(folds) for _ in range(0, len(ranked), folds)])
        held_out = [person for person, its in zip(ranked, dealt, strict=False) if its == fold]
        return [person for person in ranked if person not in held_out], held_out + self.test


def people_in(cohort: Cohort, split: str) -> list[Person]:
    """Each person's first scan that has an age and a sex."""
    first = {record.person: record for record in reversed(cohort.split(split, [AGE, SEX]))}
    return [Person(record, **record.setting([AGE, SEX])) for _, record in sorted(first.items())]


def _matched_pairs(people: Sequence[Person], pairs: int) -> list[Person]:
    """A woman and a man at each of `pairs` ages, so that neither generator can learn the other's condition."""
    chosen = []
    for sex in SEX.levels:
        members = [person for person in people if person.sex == sex]
        if not 0 < pairs < len(members):
            raise InputError(
                f"The training split has {len(members)} people of sex {sex}. The generators would take {pairs}, and "
                "both they and the predictors need some. Add people, or change generator_share."
            )
        ages = np.quantile([person.age for person in people], (np.arange(pairs) + 0.5) / pairs)
        _, nearest = linear_sum_assignment((ages[:, None] - [person.age for person in members]) ** 2)
        chosen += [members[index] for index in nearest]
    return chosen
