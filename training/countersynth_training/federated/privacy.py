"""Differential privacy for each patient: DP-SGD in which a patient, with all their slices, is one record."""

import math
import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from pydantic import BaseModel, ValidationError
from torch import Tensor

from napari_countersynth.errors import InputError
from napari_countersynth.files import staged_file
from napari_countersynth.models.storage import summarise
from napari_countersynth.models.translator import Guarantee

Budget = Guarantee
"""The weakest guarantee that a site accepts."""

LEDGER_FILE = "privacy.json"
_FORMAT_VERSION = 1
# Opacus's orders stop at 63, which cannot show an ε below about 0.1.
_ORDERS = [*RDPAccountant.DEFAULT_ALPHAS, 96, 128, 256, 512]
# The search for a noise level passes through extremes, where any order gives a valid if loose bound.
warnings.filterwarnings("ignore", "Optimal order is the", module="opacus")


def checked_budget(epsilon: float, delta: float) -> Budget:
    try:
        return Budget(epsilon=epsilon, delta=delta)
    except ValidationError as error:
        raise InputError(f"The privacy budget is not valid: {summarise(error)}") from error


class BudgetSpent(Exception):
    """Another round would take the site past its budget."""


class Charge(BaseModel, frozen=True):
    run: str
    noise_multiplier: float
    sample_rate: float
    steps: int


class _Book(BaseModel):
    format_version: int = _FORMAT_VERSION
    spent: Guarantee | None = None
    charges: list[Charge] = []


class Ledger:
    """Every private step that a site's data have been used for, in any run. Nothing ever clears it."""

    def __init__(self, folder: Path, budget: Budget) -> None:
        self.path, self.budget = folder / LEDGER_FILE, budget

    def charges(self) -> list[Charge]:
        try:
            book = _Book.model_validate_json(self.path.read_bytes()) if self.path.exists() else _Book()
        except ValidationError as error:
            raise InputError(f"{self.path} is damaged, so the privacy already spent is unknown. Restore it.") from error
        if book.format_version > _FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer release. Upgrade.")
        return book.charges

    def epsilon(self, charges: Iterable[Charge]) -> float:
        steps: dict[tuple[float, float], int] = {}
        for charge in charges:
            key = (charge.noise_multiplier, charge.sample_rate)
            steps[key] = steps.get(key, 0) + charge.steps
        accountant = RDPAccountant()
        accountant.history = [(*key, count) for key, count in steps.items()]
        return float(accountant.get_epsilon(self.budget.delta, alphas=_ORDERS))

    def check(self, charge: Charge) -> Guarantee:
        """What will have been spent after `charge`. Raises `BudgetSpent` if that is too much."""
        epsilon = self.epsilon([*self.charges(), charge])
        if epsilon > self.budget.epsilon:
            raise BudgetSpent(
                f"Another round would spend ε = {epsilon:.2f}, and the budget is {self.budget.epsilon:g}."
            )
        return Guarantee(epsilon=epsilon, delta=self.budget.delta)

    def record(self, charge: Charge) -> Guarantee:
        """Returns only once the charge is on the disk."""
        book = _Book(spent=self.check(charge), charges=[*self.charges(), charge])
        with staged_file(self.path, overwrite=True) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.write(book.model_dump_json(indent=1))
            file.flush()
            os.fsync(file.fileno())
        if os.name == "posix":  # the rename too must survive a power cut
            folder = os.open(self.path.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)
        assert book.spent
        return book.spent


@cache
def noise_multiplier(budget: Budget, sample_rate: float, steps: int) -> float:
    """The least noise with which `steps` steps fit the budget."""
    try:
        return get_noise_multiplier(
            target_epsilon=budget.epsilon,
            target_delta=budget.delta,
            sample_rate=sample_rate,
            steps=steps,
            epsilon_tolerance=budget.epsilon / 200,
            alphas=_ORDERS,
        )
    except ValueError as error:
        raise InputError(f"No amount of noise gives ε = {budget.epsilon:.3g} at δ = {budget.delta:g}.") from error


def noise_to_signal(noise: float, patients_per_step: float, steps: int, parameters: int) -> float:
    """The length of a run's summed noise, over the most that its patients' clipped gradients could add up to."""
    return noise * math.sqrt(parameters / steps) / patients_per_step


class Mechanism:
    """Poisson sampling, clipping and Gaussian noise, over the gradient of all a site's networks as one vector."""

    def __init__(self, size: int, clip_norm: float, noise: float, sample_rate: float, device: torch.device) -> None:
        self.sample_rate = sample_rate
        self._vector = torch.nn.Parameter(torch.zeros(size, device=device))
        self._clipper = DPOptimizer(
            torch.optim.SGD([self._vector]),
            noise_multiplier=noise,
            max_grad_norm=clip_norm,
            expected_batch_size=None,
            loss_reduction="sum",
        )
        # Never stored or reused. torch's generator is not used, because it keeps only 32 bits of a seed.
        self.secret = np.random.default_rng(secrets.randbits(128))

    def clipped_sum(self, gradients: Iterable[Tensor]) -> Tensor:
        """Each of `gradients` is all that one patient contributes."""
        self._vector.summed_grad = torch.zeros_like(self._vector)  # type: ignore[attr-defined]
        for gradient in gradients:
            # One patient's NaN would show in the sum, however much noise was added.
            self._vector.grad_sample = gradient.nan_to_num(0, 0, 0)[None]  # type: ignore[attr-defined]
            self._clipper.clip_and_accumulate()
        return self._vector.summed_grad  # type: ignore[attr-defined]

    def noisy_mean(self, patients: Sequence[object], gradient_of: Callable[[int], Tensor]) -> Tensor:
        """One step's gradient. It is noised, and counts as a step, even when nobody was drawn."""
        drawn = np.flatnonzero(self.secret.random(len(patients)) < self.sample_rate)
        total = self.clipped_sum(map(gradient_of, drawn.tolist()))
        deviation = self._clipper.noise_multiplier * self._clipper.max_grad_norm
        noise = total.new_tensor(self.secret.normal(0, deviation, len(total)))
        # Divided by the expected count, because the actual one is private.
        return (total + noise) / (self.sample_rate * len(patients))
