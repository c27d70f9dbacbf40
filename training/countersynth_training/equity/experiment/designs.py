"""The ways in which a training set is made unfair, and the methods that are compared on each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from numpy.random import Generator as Rng

from countersynth_training.equity.experiment.lesions import natural_loads
from countersynth_training.equity.experiment.roles import Person
from countersynth_training.equity.groups import AgeGroups
from napari_countersynth.errors import InputError

Objective = Literal["ERM", "DRO", "CF-Net"]
YOUNGER, MIDDLE_AGED, OLDER = range(3)


@dataclass(frozen=True)
class Method:
    objective: Objective
    scans: str | None = None
    """What tops up the small groups. Without, their own members are repeated."""

    @property
    def name(self) -> str:
        return f"{self.objective} + {self.scans}" if self.scans else self.objective


BASE = Method("ERM")
_ERM = (BASE, Method("ERM", "CounterSynth"), Method("ERM", "LGAN"), Method("ERM", "elastic"))
_DRO = (Method("DRO"), Method("DRO", "CounterSynth"), Method("DRO", "LGAN"))
METHODS = (*_ERM, *_DRO, Method("CF-Net"))


@dataclass(frozen=True)
class Case:
    """A person, with a lesion load where the design has one: 0 for low, and 1 for high."""

    person: Person
    load: int | None = None

    @property
    def values(self) -> dict[str, Any]:
        return {"age": self.person.age, "sex": self.person.sex, "load": self.load}

    @property
    def channel(self) -> int:
        """Of the bank's scans."""
        return 0 if self.load is None else 1 + self.load


@dataclass(frozen=True)
class Design:
    title: str
    target: Literal["sex", "age", "load"]
    attributes: tuple[str, ...]
    """What counterfactuals change, and what the subgroups are made by."""
    minority: int | str | None
    """The age group or sex that is scarce. The collider has none."""
    methods: tuple[Method, ...] = METHODS

    @property
    def share_of(self) -> str:
        """What the design's percentage counts."""
        return {OLDER: "older people", YOUNGER: "younger people", "M": "men", None: "natural cases"}[self.minority]

    def training(self, people: Sequence[Person], percent: int, age_groups: AgeGroups, rng: Rng) -> list[Case]:
        cases = [Case(person) for person in people]
        if self.target == "load":
            cases = [Case(*pair) for pair in zip(people, natural_loads(rng, people, age_groups), strict=True)]
        cases = [cases[index] for index in rng.permutation(len(cases))]
        if self.minority is None:
            natural = round(len(cases) * percent / 100)
            cases[natural:] = [_collided(case, age_groups) for case in cases[natural:]]
        else:
            cases = self._with_minority(cases, percent, age_groups)
        if len({case.values[self.target] for case in cases}) < 2:
            raise InputError(f"{self.title}: the training people do not differ in {self.target}. Add people.")
        return cases

    def scored(self, people: Sequence[Person]) -> list[Case]:
        """Everyone is scored with both loads, so that each subgroup holds both classes."""
        return [Case(person, load) for person in people for load in ((0, 1) if self.target == "load" else (None,))]

    def _with_minority(self, cases: Sequence[Case], percent: int, age_groups: AgeGroups) -> list[Case]:
        scarce = [case for case in cases if self.minority in (case.person.sex, age_groups.index(case.person.age))]
        others = [case for case in cases if case not in scarce]
        wanted = round(len(others) * percent / (100 - percent))
        if not others or wanted > len(scarce) or (percent and not wanted):
            raise InputError(
                f"{self.title}: {self.share_of} cannot make up {percent}% of the training set. "
                f"A fold has {len(scarce)} of them, and {len(others)} others."
            )
        return others + scarce[:wanted]


def _collided(case: Case, age_groups: AgeGroups) -> Case:
    """As if the high loads had been recruited among men past their youth, and the low ones everywhere else."""
    return replace(case, load=int(case.person.sex == "M" and age_groups.index(case.person.age) != YOUNGER))


# As in the paper, regression goes without DRO and CF-Net, and the collider's two confounders without CF-Net.
DESIGNS = {
    "missing-older": Design("Sex classification, with older people missing", "sex", ("age",), OLDER),
    "missing-men": Design("Age regression, with men missing", "age", ("sex",), "M", _ERM),
    "confounded-older": Design(
        "Simulated lesions confounded by age, with older people missing", "load", ("age",), OLDER
    ),
    "confounded-younger": Design(
        "Simulated lesions confounded by age, with younger people missing", "load", ("age",), YOUNGER
    ),
    "collider": Design("Simulated lesions under collider bias", "load", ("age", "sex"), None, (*_ERM, *_DRO)),
}
