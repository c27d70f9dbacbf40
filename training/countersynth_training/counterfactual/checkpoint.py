"""What a counterfactual run's checkpoint holds besides tensors."""

import math
from pathlib import Path

from countersynth_training.checkpoints import State, load_state
from countersynth_training.counterfactual.recipe import Recipe


class RunState(State):
    recipe: Recipe
    cohort_sha256: str
    step: int = 0
    best_step: int = 0
    best_score: float = math.inf


def read_state(path: Path) -> RunState:
    return load_state(path, RunState)
