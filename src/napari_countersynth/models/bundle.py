"""A model on disk: a folder with safetensors weights and a JSON card. Nothing in it is ever unpickled."""

import copy
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, Field, ValidationError

from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike, staged
from napari_countersynth.imaging.template import Grid
from napari_countersynth.models.anatomical import AnatomicalUNet
from napari_countersynth.models.conditions import Condition, Setting
from napari_countersynth.models.generator import Generator, LabelUNet, PopulationField

FORMAT_VERSION = 1
CARD_FILE = "card.json"
WEIGHTS_FILE = "weights.safetensors"
SHIPPED_MODEL = Path(__file__).parent / "shipped" / "countersynth-ixi"
ARCHITECTURES: Mapping[str, type[Generator]] = {
    "anatomical-unet": AnatomicalUNet,
    "label-unet": LabelUNet,
    "population-field": PopulationField,
}


class Card(BaseModel, extra="forbid"):
    """What a model is, where it came from, and what is known of it."""

    format_version: int = FORMAT_VERSION
    name: str
    architecture: str
    grid: Grid
    conditions: list[Condition] = Field(min_length=1)
    weights_sha256: str = ""
    training_data: str = ""
    training_scans: list[str] = []
    """Short hashes of their voxels, by which evaluation refuses to test on them."""
    credits: list[str] = []
    private: bool = False
    """Whether training gave a differential privacy guarantee."""
    command: str = ""
    recipe: dict[str, Any] = {}
    results: dict[str, Any] = {}
    limits: list[str] = []


@dataclass(frozen=True, eq=False)
class Model:
    card: Card
    generator: Generator

    def fields(self, image: torch.Tensor, own: Setting) -> torch.Tensor:
        """The generator's fields, on the image's device. The model itself stays on the CPU, so threads can share it."""
        generator = self.generator if image.is_cpu else copy.deepcopy(self.generator).to(image.device)
        # CUDA would otherwise round convolutions to 10 bits, and disagree with a CPU.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return generator.fields(image, own)

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        state = {name: tensor.cpu().contiguous() for name, tensor in self.generator.state_dict().items()}
        weights = safetensors.torch.save(state)
        card = self.card.model_copy(update={"weights_sha256": hashlib.sha256(weights).hexdigest()})
        with staged(Path(folder), [WEIGHTS_FILE, CARD_FILE], overwrite=overwrite) as scratch:
            (scratch / WEIGHTS_FILE).write_bytes(weights)
            (scratch / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")


ModelSource = Model | PathLike | None


def load_model(source: ModelSource = None, architectures: Mapping[str, type[Generator]] = ARCHITECTURES) -> Model:
    """Open the bundle at a path (its folder, or either file in it), or the shipped one."""
    if isinstance(source, Model):
        return source
    folder = bundle_folder(source)
    card = read_card(folder)
    if card.architecture not in architectures:
        raise InputError(f"{folder} holds a '{card.architecture}', not one of: {', '.join(architectures)}.")
    weights = (folder / WEIGHTS_FILE).read_bytes()
    if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
        raise InputError(f"{folder / WEIGHTS_FILE} is damaged: its hash is not the one on the card.")
    # Building a network draws random numbers, which a caller's seeded run must not feel.
    with torch.random.fork_rng(devices=[]):
        generator = architectures[card.architecture](card.grid, card.conditions)
    try:
        generator.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(f"The weights in {folder} do not fit the network that its card describes.") from error
    return Model(card, generator.eval().requires_grad_(False))


def read_card(source: ModelSource = None) -> Card:
    if isinstance(source, Model):
        return source.card
    path = bundle_folder(source) / CARD_FILE
    try:
        fields = json.loads(path.read_bytes())
        version = int(fields["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: it is not a model card.") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} is in format {version}, and this release reads {FORMAT_VERSION}. Upgrade.")
    try:
        return Card.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {summarise(error)}") from error


def summarise(error: ValidationError) -> str:
    """One line that names each bad field."""
    return "; ".join(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ") for problem in error.errors()
    )


def bundle_folder(source: PathLike | None) -> Path:
    path = SHIPPED_MODEL if source is None else Path(source).expanduser()
    folder = path.parent if path.name in (CARD_FILE, WEIGHTS_FILE) else path
    if not all((folder / name).is_file() for name in (CARD_FILE, WEIGHTS_FILE)):
        raise InputError(f"{path} is not a model bundle: a folder with {CARD_FILE} and {WEIGHTS_FILE}.")
    return folder
