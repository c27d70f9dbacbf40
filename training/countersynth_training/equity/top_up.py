"""Who is added to a training set, so that all its groups are as large as the largest."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.random import Generator as Rng

from countersynth_training.equity.groups import AgeGroups
from napari_countersynth.errors import InputError
from napari_countersynth.models.conditions import SEX, Setting

Group = tuple[Any, ...]
"""A value for each column. For age it is the index of an age group."""


@dataclass(frozen=True)
class _Shortfall:
    group: Group
    donors: list[int]


class TopUp:
    """The places to fill in each group, and who can fill them.

    A donor comes from a larger group that differs only in columns that can `change`. Where there is no such group,
    the group's own members are repeated, and where it has none either, it is listed in `unreachable`.
    """

    def __init__(
        self,
        people: Sequence[Mapping[str, Any]],
        by: Sequence[str],
        change: Sequence[str],
        age_groups: AgeGroups,
        age_spans: Sequence[tuple[float, float]],
    ) -> None:
        """Target ages are drawn from `age_spans`, which has one for each age group."""
        if not people:
            raise InputError("There is nobody to train on.")
        self.by, self.age_groups, self.age_spans = by, age_groups, age_spans
        self.groups = [self.group_of(person) for person in people]
        members: dict[Group, list[int]] = defaultdict(list)
        for index, group in enumerate(self.groups):
            members[group].append(index)
        known: dict[str, Sequence[Any]] = {"age": range(len(age_groups.names)), "sex": SEX.levels}
        levels = [known.get(name) or list(dict.fromkeys(person[name] for person in people)) for name in by]
        self.sizes = sizes = {group: len(members[group]) for group in itertools.product(*levels)}
        fixed = [column for column, name in enumerate(by) if name not in change]
        self._places: list[_Shortfall] = []
        self.unreachable: list[Group] = []
        for group, size in sizes.items():
            larger = (other for other in sizes if sizes[other] > size and all(other[c] == group[c] for c in fixed))
            if donors := [index for other in larger for index in members[other]] or members[group]:
                self._places += [_Shortfall(group, donors)] * (max(sizes.values()) - size)
            else:
                self.unreachable.append(group)

    def __len__(self) -> int:
        """How many each epoch holds, real and added."""
        return len(self.groups) + len(self._places)

    def group_of(self, person: Mapping[str, Any]) -> Group:
        return tuple(self.age_groups.index(person[name]) if name == "age" else person[name] for name in self.by)

    def draw(self, index: int, rng: Rng) -> tuple[int, Setting]:
        """A person, and what to change about them. The first indices are the real people, unchanged."""
        if index < len(self.groups):
            return index, {}
        place = self._places[index - len(self.groups)]
        donor = place.donors[rng.integers(len(place.donors))]
        changes = {n: new for n, new, old in zip(self.by, place.group, self.groups[donor], strict=True) if new != old}
        if "age" in changes:
            changes["age"] = float(rng.uniform(*self.age_spans[changes["age"]]))
        return donor, changes

    def describe(self, group: Group) -> str:
        pairs = zip(self.by, group, strict=True)
        return ", ".join(f"{name} {self.age_groups.names[x] if name == 'age' else x}" for name, x in pairs)
