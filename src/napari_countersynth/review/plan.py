"""What each case of a worklist is opened at."""

from dataclasses import dataclass

import numpy as np

from napari_countersynth.counterfactual.subject import Subject
from napari_countersynth.errors import InputError
from napari_countersynth.models.conditions import Categorical, Continuous, Setting
from napari_countersynth.models.translator import contrast_name
from napari_countersynth.review.worklist_store import Verdict

COUNTERFACTUAL = "counterfactual"


@dataclass(frozen=True)
class Plan:
    age: float = 75.0
    relative: bool = False
    """Whether `age` is added to each person's own."""
    other_sex: bool = False
    of: str = COUNTERFACTUAL
    """What is judged: the counterfactual, or a translation such as "T1 to FLAIR"."""

    def __post_init__(self) -> None:
        if self.of != COUNTERFACTUAL and not self.contrasts:
            raise InputError(
                f"A plan judges the {COUNTERFACTUAL}, or a translation such as 'T1 to FLAIR', not '{self.of}'."
            )
        if self.contrasts:
            object.__setattr__(self, "of", " to ".join(map(contrast_name, self.contrasts)))

    @classmethod
    def like(cls, verdict: Verdict) -> "Plan":
        """The plan under which to carry on from a verdict."""
        other_sex = verdict.target.get("sex") != verdict.own.get("sex")
        return cls(verdict.target.get("age", cls.age), other_sex=other_sex, of=verdict.of)

    @property
    def contrasts(self) -> tuple[str, str] | None:
        """The source and the target of the translation that is judged, if one is."""
        source, found, target = self.of.partition(" to ")
        return (source, target) if found else None

    def target(self, subject: Subject) -> Setting:
        """An age is held within the model's range. A translation is of the real scan, so nothing changes for it."""
        target = dict(subject.own)
        for condition in subject.model.card.conditions if self.of == COUNTERFACTUAL else ():
            if condition.name == "age" and isinstance(condition, Continuous):
                target["age"] = float(np.clip(self.age + self.relative * target["age"], *condition.limits))
            elif condition.name == "sex" and isinstance(condition, Categorical) and self.other_sex:
                target["sex"] = next(level for level in condition.levels if level != target["sex"])
        return target
