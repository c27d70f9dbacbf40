"""Tensors on disk, for checkpoints and caches."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from napari_countersynth.errors import InputError
from napari_countersynth.files import staged_file


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    packed = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    with staged_file(path, overwrite=True) as scratch:
        try:
            safetensors.torch.save_file(packed, scratch, metadata)
        except safetensors.SafetensorError as error:  # its type for a full disk too
            raise OSError(f"{path} cannot be written. {error}") from error


def load_tensors(path: Path) -> dict[str, Tensor]:
    """They are mapped from the disk, and so read only when they are used."""
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged. Delete it, and repeat the command that made it.") from error
