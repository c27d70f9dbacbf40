"""The coordinator's side, whether sites are simulated or remote: FedAvg over the generators."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from countersynth_training.checkpoints import CHECKPOINT_FILE, MODEL_FOLDER, State, load_state, restore, save_checkpoint
from countersynth_training.translation.recipe import Recipe
from napari_countersynth.errors import InputError
from napari_countersynth.files import check_writable
from napari_countersynth.models.storage import CARD_FILE, WEIGHTS_FILE
from napari_countersynth.models.translator import (
    LESION_WARNING,
    Generators,
    Guarantee,
    TranslationCard,
    Translator,
    load_translator,
)

_MAX_PATIENTS = 1_000_000

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Update:
    """All that leaves a site."""

    weights: Weights
    patients: int
    guarantee: Guarantee | None = None
    """What the site has spent so far, or None where privacy is off."""
    aligned_pairs: bool = False
    """Whether the site trains on pairs in register, from which the uncertainty map is learned."""


class Contribution(BaseModel):
    patients: int
    rounds: int
    guarantee: Guarantee | None
    aligned_pairs: bool


class _FederationState(State):
    recipe: Recipe
    data: str = ""
    rounds_done: int = 0
    sites: dict[str, Contribution] = Field(default_factory=dict)


class Federation:
    """The shared generators, checkpointed in `folder` after each round, and resumed from there.

    `data` names whatever else must be the same for a run to resume.
    """

    def __init__(
        self, recipe: Recipe, folder: Path, *, overwrite: bool = False, command: str = "", data: str = ""
    ) -> None:
        self.recipe, self.folder, self._command = recipe, folder, command
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(recipe.seed)
            self.generators = Generators(recipe.contrasts, recipe.design)
        self._checkpoint = folder / CHECKPOINT_FILE
        if self._checkpoint.exists() and not overwrite:
            self._state = load_state(self._checkpoint, _FederationState)
            if (self._state.recipe.fingerprint, self._state.data) != (recipe.fingerprint, data):
                raise InputError(
                    f"{folder} holds a run with another recipe or other data. Use another, or --overwrite."
                )
            restore(self._checkpoint, self.generators)
        else:
            check_writable(folder / MODEL_FOLDER, [CARD_FILE, WEIGHTS_FILE], overwrite=overwrite)
            self._state = _FederationState(recipe=recipe, data=data)
            save_checkpoint(self._checkpoint, self._state, self.generators)

    @property
    def round_number(self) -> int:
        """The next round, counted from 1."""
        return self._state.rounds_done + 1

    @property
    def finished(self) -> bool:
        return self._state.rounds_done >= self.recipe.rounds

    @property
    def weights(self) -> Weights:
        return {name: tensor.clone() for name, tensor in self.generators.state_dict().items()}

    def aggregate(self, updates: Mapping[str, Update]) -> dict[str, str]:
        """Average the sound updates by their patients, and say why each other was rejected.

        The round is over unless none was sound.
        """
        current = self.generators.state_dict()
        rejected = {site: fault for site, update in updates.items() if (fault := _fault(update, current))}
        # Sorted, so that the order of arrival does not change the rounding.
        sound = {site: updates[site] for site in sorted(updates) if site not in rejected}
        if sound:
            total = sum(update.patients for update in sound.values())
            self.generators.load_state_dict(
                {
                    name: sum(update.weights[name].double() * (update.patients / total) for update in sound.values())
                    for name in current
                }
            )
            for site, update in sound.items():
                self._note(site, update)
            self._state.rounds_done += 1
            save_checkpoint(self._checkpoint, self._state, self.generators)
        return rejected

    def save_bundle(self) -> Path:
        sites = list(self._state.sites.values())
        if not sites:
            raise InputError("No site completed a round, so there is no model to save.")
        if self._is_saved():
            return self.folder / MODEL_FOLDER  # with any results that its card has gained since
        guarantees = [site.guarantee for site in sites if site.guarantee]
        private = len(guarantees) == len(sites)
        patients = ", ".join(str(site.patients) for site in sites)
        extent = f"{self._state.rounds_done} rounds; patients by site: {patients}."
        card = TranslationCard(
            name=self.recipe.name,
            contrasts=self.recipe.contrasts,
            design=self.recipe.design,
            field_mm=self.recipe.crop_mm,
            private=private,
            guarantee=Guarantee(epsilon=max(g.epsilon for g in guarantees), delta=max(g.delta for g in guarantees))
            if private
            else None,
            has_uncertainty=any(site.aligned_pairs for site in sites),
            training_data=f"{self.recipe.training_data} {extent}".strip(),
            credits=list(self.recipe.credits),
            command=self._command,
            recipe=self.recipe.model_dump(mode="json"),
            limits=[LESION_WARNING, *self.recipe.limits],
        )
        Translator(card, self.generators).save(self.folder / MODEL_FOLDER, overwrite=True)
        return self.folder / MODEL_FOLDER

    def _is_saved(self) -> bool:
        try:
            saved = load_translator(self.folder / MODEL_FOLDER).generators.state_dict()
        except InputError:
            return False
        return saved.keys() == self.weights.keys() and all(map(torch.equal, saved.values(), self.weights.values()))

    def _note(self, site: str, update: Update) -> None:
        earlier = self._state.sites.get(site)
        self._state.sites[site] = Contribution(
            patients=update.patients,
            rounds=earlier.rounds + 1 if earlier else 1,
            # One round without privacy stays in the weights.
            guarantee=None if earlier and not earlier.guarantee else update.guarantee,
            aligned_pairs=update.aligned_pairs,
        )


def weights_fault(weights: Weights, expected: Weights) -> str | None:
    """Why `weights` cannot stand in for `expected`, if they cannot."""
    if weights.keys() != expected.keys():
        return "its tensors are not the generators'"
    for name, tensor in weights.items():
        if (tensor.shape, tensor.dtype) != (expected[name].shape, expected[name].dtype):
            return f"{name} has the wrong shape or type"
        if not tensor.isfinite().all():
            return f"{name} holds NaN or infinity"
    return None


def _fault(update: Update, expected: Weights) -> str | None:
    if not (isinstance(update.patients, int) and 0 < update.patients <= _MAX_PATIENTS):
        return f"its count of patients is not from 1 to {_MAX_PATIENTS:,}"
    return weights_fault(update.weights, expected)
