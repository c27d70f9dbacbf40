"""One hospital's side, whether it is simulated or remote: train the generators for a round on its own patients."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.random import Generator as Rng
from torch import Tensor

from countersynth_training.checkpoints import State, load_state, restore, save_checkpoint
from countersynth_training.devices import training_device
from countersynth_training.federated.aggregation import Update, Weights, weights_fault
from countersynth_training.federated.privacy import (
    Budget,
    BudgetSpent,
    Charge,
    Ledger,
    Mechanism,
    noise_multiplier,
    noise_to_signal,
)
from countersynth_training.optimisation import KernelMuon, rate_factor, wide_kernels
from countersynth_training.translation.batches import Sampler
from countersynth_training.translation.objective import Objective
from countersynth_training.translation.patients import Patient
from countersynth_training.translation.recipe import Profile, Recipe
from napari_countersynth.errors import InputError
from napari_countersynth.models.translator import Guarantee

# On IXI's slices, a model matched a lookup table at a ratio of 1, and fell well short of it at 2.
MAX_NOISE_TO_SIGNAL = 1.5


class _SiteState(State):
    restarts: int = 0
    round_number: int = 0
    received_sha256: str = ""
    spent: Guarantee | None = None


class Site:
    """Keeps its discriminators, optimisers and privacy ledger in `folder`, so that a fresh process carries on.

    With a `budget`, all its networks train under one guarantee for each patient.
    """

    def __init__(
        self,
        name: str,
        patients: Sequence[Patient],
        recipe: Recipe,
        folder: Path,
        *,
        profile: Profile | None = None,
        budget: Budget | None = None,
        device: str | None = None,
    ) -> None:
        self.name, self.patients, self.recipe = name, patients, recipe
        self.profile, self.device = profile or Profile(), training_device(device)
        self.steps = math.ceil(len(patients) * recipe.epochs / recipe.batch)
        self.losses: dict[str, float] = {}
        """The last round's means, for the site's own eyes. A private site keeps none."""
        self._sampler = Sampler(recipe, self.profile, self.device)
        self._start_afresh()
        self._check_data(private=budget is not None)
        # Networks that were trained without privacy must never be taken up by a private run.
        setup = _digest(recipe.fingerprint, self.profile.model_dump_json(exclude={"share"}), budget is None)
        self._checkpoint = folder / f"run-{setup.hex()[:16]}.safetensors"
        if self._checkpoint.exists():
            self._state = load_state(self._checkpoint, _SiteState)
            restore(self._checkpoint, self.objective, self._optimisers)
        self._ledger = Ledger(folder, budget) if budget else None
        self.charge = self._plan(self._state.restarts)
        """What each round costs."""

    def train(self, round_number: int, weights: Weights) -> Update:
        """Raises `BudgetSpent` rather than exceed the budget. A round that is asked for again costs nothing."""
        if fault := weights_fault(weights, self.objective.generators.state_dict()):
            raise InputError(f"The coordinator's weights cannot be used: {fault}.")
        received = hashlib.sha256(safetensors.torch.save({k: t.contiguous() for k, t in weights.items()})).hexdigest()
        if (round_number, received) != (self._state.round_number, self._state.received_sha256):
            restarts = self._state.restarts
            if round_number <= self._state.round_number:  # the coordinator has begun a new run
                restarts += 1
                try:
                    self.charge = self._plan(restarts)
                except InputError as error:
                    raise BudgetSpent(str(error)) from None
                self._start_afresh()
            if self._ledger and self.charge:
                self._ledger.check(self.charge)
            self._state = _SiteState(restarts=restarts)
            self.objective.generators.load_state_dict(weights)
            self._train_round(round_number)
            spent = self._ledger.record(self.charge) if self._ledger and self.charge else None
            self._state = _SiteState(
                round_number=round_number, received_sha256=received, spent=spent, restarts=restarts
            )
            save_checkpoint(self._checkpoint, self._state, self.objective, self._optimisers)
        trained = self.objective.generators.state_dict()
        return Update(
            {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in trained.items()},
            patients=len(self.patients),
            guarantee=self._state.spent,
            aligned_pairs=self.objective.uses_pairs and self.profile.aligned,
        )

    def patient_gradient(self, patient: Patient, rng: Rng) -> Tensor:
        """All that a patient adds to a private step: every network's gradient, over slices, views and contrasts."""
        gradients, _ = self.objective.gradients(self._sampler.draw(rng, [patient], self.recipe.clipping.slices), rng)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def _train_round(self, round_number: int) -> None:
        parameters = self.objective.makers + self.objective.judges
        sizes = [parameter.numel() for parameter in parameters]
        rng = np.random.default_rng([self.recipe.seed, round_number, *_digest(self.name)])
        if charge := self.charge:
            clip_norm = self.recipe.clipping.norm
            mechanism = Mechanism(sum(sizes), clip_norm, charge.noise_multiplier, charge.sample_rate, self.device)
        self.losses = {}
        for step in range(self.steps):
            if charge:
                gradients: Sequence[Tensor] = mechanism.noisy_mean(
                    self.patients, lambda index: self.patient_gradient(self.patients[index], mechanism.secret)
                ).split(sizes)
            else:
                gradients, terms = self.objective.gradients(
                    self._sampler.draw(rng, self.patients, self.recipe.batch), rng
                )
                self.losses |= {name: self.losses.get(name, 0) + term / self.steps for name, term in terms.items()}
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(gradient.view_as(parameter))
            done = (round_number - 1 + (step + 0.5) / self.steps) / self.recipe.rounds
            for optimiser, rate in zip(self._optimisers, self._rates, strict=True):
                optimiser.param_groups[0]["lr"] = rate * (rate_factor(done) if self.recipe.decay else 1)
                optimiser.step()

    def _start_afresh(self) -> None:
        recipe = self.recipe
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            self.objective = objective = Objective(recipe, self.profile).to(self.device)
        kernels = wide_kernels(objective.makers) if recipe.muon else {}
        betas = (0.5 if recipe.losses.adversarial else 0.9, 0.999)
        self._optimisers: list[torch.optim.Optimizer] = [
            torch.optim.Adam([p for p in objective.makers if p not in kernels], betas=betas, foreach=True),
            *([KernelMuon(kernels)] if kernels else []),
        ]
        self._rates = [recipe.learning_rate] * len(self._optimisers)
        if objective.judges:
            self._optimisers.append(torch.optim.Adam(objective.judges, betas=betas, foreach=True))
            self._rates.append(recipe.discriminator_learning_rate)
        self._state = _SiteState()

    def _check_data(self, private: bool) -> None:
        losses, (hub, *others) = self.recipe.losses, self.recipe.contrasts
        if missing := [c for c in self.recipe.contrasts if not any(patient.has(c) for patient in self.patients)]:
            raise InputError(f"The site '{self.name}' has no {' or '.join(missing)} scans, which the recipe needs.")
        visits = [visit.stacks.keys() for patient in self.patients for visit in patient.visits]
        has_pairs = all(any({hub, other} <= visit for visit in visits) for other in others)
        if losses.needs_pairs and not (self.objective.uses_pairs and has_pairs):
            raise InputError(f"The recipe learns only from pairs, and the site '{self.name}' has none.")
        if self.objective.uses_pairs and not has_pairs:
            raise InputError(
                f"The site '{self.name}' has no pairs. Mark it so: --unpaired, or paired=false in its sites."
            )
        apart = [patient.name for patient in self.patients if not all(visit.in_register for visit in patient.visits)]
        if apart and self.objective.uses_pairs and self.profile.aligned:
            raise InputError(
                f"The contrasts of {', '.join(apart)} are not in register. Register them, or mark the site "
                f"'{self.name}' so: --unregistered, or registered=false in its sites."
            )
        if private and losses.correction and not self.profile.paired:
            raise InputError("The correction loss compares two patients at an unpaired site, so it cannot be private.")

    def _plan(self, restarts: int) -> Charge | None:
        """The noise with which the whole run fits what other runs have left of the budget."""
        if not (ledger := self._ledger):
            return None
        budget, count, run = ledger.budget, len(self.patients), f"{self._checkpoint.stem}-{restarts}"
        if budget.delta * count >= 1:
            raise InputError(
                f"δ = {budget.delta:g} protects nobody among {count} patients. It must be below 1/{count}."
            )
        earlier = ledger.epsilon(charge for charge in ledger.charges() if charge.run != run)
        if earlier > 0.98 * budget.epsilon:
            raise InputError(
                f"Earlier runs have spent ε = {earlier:.2f} of the budget of {budget.epsilon:g} (see {ledger.path})."
            )
        rate, steps = min(self.recipe.batch / count, 1.0), self.steps * self.recipe.rounds
        noise = noise_multiplier(Budget(epsilon=budget.epsilon - earlier, delta=budget.delta), rate, steps)
        size = sum(parameter.numel() for parameter in self.objective.generators.parameters())
        excess = noise_to_signal(noise, rate * count, steps, size) / MAX_NOISE_TO_SIGNAL
        if excess > 1:
            raise InputError(
                f"The site '{self.name}' is too small to learn anything at ε = {budget.epsilon:g}: noise would drown "
                f"its {count} patients in generators of {size:,} weights. It needs about {math.ceil(count * excess):,} "
                "patients, a smaller design (as in the recipe 'private'), a larger --epsilon, or no privacy."
            )
        return Charge(run=run, noise_multiplier=noise, sample_rate=rate, steps=self.steps)


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
