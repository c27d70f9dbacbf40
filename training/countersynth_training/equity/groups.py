"""Age groups, which rebalancing, audits and the experiments share."""

import bisect
import itertools
from collections.abc import Sequence

from napari_countersynth.errors import InputError

AGE_EDGES = (40.0, 60.0)


class AgeGroups:
    """Each edge is the first age of a group, so 40 and 60 make "under 40", "40 to 60" and "60 and over"."""

    def __init__(self, edges: Sequence[float] = AGE_EDGES) -> None:
        self.edges = tuple(map(float, edges))
        if not self.edges or not all(low < high for low, high in itertools.pairwise((0, *self.edges, 150))):
            raise InputError(f"The age edges must be years that increase, such as 40 and 60, not {list(edges)}.")
        between = [f"{low:g} to {high:g}" for low, high in itertools.pairwise(self.edges)]
        self.names = [f"under {self.edges[0]:g}", *between, f"{self.edges[-1]:g} and over"]

    def index(self, age: float) -> int:
        return bisect.bisect_right(self.edges, age)

    def name(self, age: float) -> str:
        return self.names[self.index(age)]

    def spans(self, youngest: float, oldest: float) -> list[tuple[float, float]]:
        """Each group's first and last age, when the outer groups end at these."""
        if not youngest < self.edges[0] <= self.edges[-1] < oldest:
            raise InputError(
                f"The age edges {list(self.edges)} must lie between {youngest:g} and {oldest:g}, "
                "the ages that counterfactuals are made for."
            )
        return list(itertools.pairwise((youngest, *self.edges, oldest)))
