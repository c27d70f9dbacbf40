"""The translators that are found by themselves: the shipped one, and the user's own."""

import os
import warnings
from pathlib import Path

from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike
from napari_countersynth.models.storage import CARD_FILE, SHIPPED_FOLDER, find_bundle, load_card
from napari_countersynth.models.translator import TranslationCard, Translator, load_translator

SHIPPED_TRANSLATOR = SHIPPED_FOLDER / "fedmed-brats"

TranslatorSource = Translator | PathLike | None


def models_folder() -> Path:
    return Path(os.environ.get("COUNTERSYNTH_MODELS") or "~/.countersynth/models").expanduser()


def installed_translators() -> dict[Path, TranslationCard]:
    """By folder, with the shipped one first. A bundle that cannot be used is passed over with a warning."""
    cards = {}
    for folder in (SHIPPED_TRANSLATOR, *sorted(card.parent for card in models_folder().glob(f"*/{CARD_FILE}"))):
        try:
            cards[folder] = load_card(find_bundle(folder), TranslationCard)
        except (InputError, OSError) as error:
            warnings.warn(str(error), stacklevel=2)
    return cards


def choose_translator(source: str, target: str, model: TranslatorSource = None) -> Translator:
    """`model`, or else the first installed one that turns `source` into `target`."""
    if model is None:
        cards = installed_translators()
        model = next((folder for folder, card in cards.items() if (source, target) in card.directions), None)
        if model is None:
            offered = _listed([direction for card in cards.values() for direction in card.directions])
            raise InputError(
                f"No installed model turns {source} into {target}. They offer {offered}. "
                f"Name a model of your own, or put its bundle in {models_folder()}."
            )
    translator = load_translator(model)
    if (source, target) not in (directions := translator.card.directions):
        raise InputError(
            f"'{translator.card.name}' does not turn {source} into {target}. It offers {_listed(directions)}."
        )
    return translator


def _listed(directions: list[tuple[str, str]]) -> str:
    return ", ".join(f"{source} to {target}" for source, target in dict.fromkeys(directions))
