"""Read and write what a MONAI dictionary holds: volumes with their affines, age and sex."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.utils import MetaKeys, SpaceKeys

from countersynth_training.equity.values import plain
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.orientation import RAS_FROM_LPS
from napari_countersynth.models.conditions import AGE, SEX, Setting

Item = Mapping[Hashable, Any]
SYNTHETIC = "synthetic"
"""The key, in an item and in its volumes' metadata, that says whether they were warped."""
_SEX_WORDS = ({"F": "f", "M": "m"}, {"F": "female", "M": "male"}, {"F": "woman", "M": "man"})


class Demographics:
    """Where items keep age and sex, and how they code sex."""

    def __init__(self, age_key: str, sex_key: str, sex_codes: Mapping[Any, str] | None) -> None:
        self.keys = {"age": age_key, "sex": sex_key}
        self._sexes = {code: SEX.checked(sex) for code, sex in (sex_codes or {}).items()}
        if self._sexes and set(self._sexes.values()) != set(SEX.levels):
            raise InputError(f"sex_codes needs a code for each sex, such as {{0: 'F', 1: 'M'}}, not {sex_codes}.")
        self._codes = {sex: code for code, sex in self._sexes.items()}

    def read(self, item: Item, name: str) -> Any:
        """The checked "age" or "sex"."""
        if self.keys[name] not in item:
            raise InputError(f"The item has no '{self.keys[name]}'. Its keys are: {', '.join(map(str, item))}.")
        value = plain(item[self.keys[name]])
        if np.ndim(value):
            raise InputError(f"The item's {name} is {value}, not one value. For a batch, use RandCounterfactualBatchd.")
        if name == "age":
            return AGE.checked(value)
        if not self._sexes and isinstance(value, int | float) and np.isfinite(value):
            raise InputError(
                f"The sex is {value}, which could mean either. Give sex_codes, such as {{0: 'F', 1: 'M'}}."
            )
        return SEX.checked(self._sexes.get(value, value))

    def written(self, item: Item, setting: Setting) -> dict[Hashable, Any]:
        """`item` with this age and sex. Tensors and arrays stay so, and all items come out alike, so they collate."""
        changed = dict(item)
        for name, value in setting.items():
            old = item[self.keys[name]]
            new: Any = self._codes.get(value, value)
            if isinstance(old, torch.Tensor):
                new = torch.full_like(old, new, dtype=None if old.is_floating_point() or name == "sex" else torch.float)
            elif isinstance(old, np.ndarray) and not isinstance(new, str):
                new = np.full_like(old, new, dtype=None if old.dtype.kind == "f" or name == "sex" else float)
            elif isinstance(old, float | np.floating) and not isinstance(new, str):
                new = type(old)(new)
            elif name == "sex" and isinstance(old, str) and not self._codes:
                new = _spelled_like(old, value)
            changed[self.keys[name]] = new
        return changed


def _spelled_like(old: str, sex: str) -> str:
    """So that a later `item["sex"] == "male"` still holds for men."""
    word = next(words[sex] for words in _SEX_WORDS if old.strip().casefold() in words.values())
    return word.upper() if old.isupper() else word if old.islower() else word.title()


def _has_channels_last(volume: MetaTensor) -> bool:
    """As a 4D file is loaded without `ensure_channel_first`, or by a first axis far too long for channels."""
    shape, in_file = tuple(volume.shape), tuple(volume.meta.get(MetaKeys.SPATIAL_SHAPE, ()))
    return len(shape) == 4 and (shape[:3] == in_file != shape[1:] or shape[0] > 8 * shape[3])


def placed(item: Item, key: Hashable) -> tuple[torch.Tensor, np.ndarray]:
    """A volume as a plain tensor (C, X, Y, Z), and its affine to RAS+ millimetres."""
    volume = item[key]
    if not isinstance(volume, MetaTensor):
        raise InputError(
            f"'{key}' is a {type(volume).__name__}, which has no affine, so left cannot be told from right. "
            "Load it with LoadImaged, or give MetaTensor(voxels, affine=affine)."
        )
    shape = tuple(volume.shape)
    if volume.is_batch:
        raise InputError(f"'{key}' is a batch {shape}. Use RandCounterfactualBatchd for those.")
    if len(shape) not in (3, 4) or min(shape[-3:]) < 2 or _has_channels_last(volume):
        raise InputError(f"'{key}' has the shape {shape}, and must be 3D with any channels first: EnsureChannelFirstd.")
    if volume.pending_operations:
        raise InputError(f"'{key}' has lazy operations pending. Put ApplyPendingd before this transform.")
    affine = volume.affine.cpu().numpy().astype(float)
    if volume.meta.get(MetaKeys.SPACE) == SpaceKeys.LPS:
        affine = RAS_FROM_LPS @ affine
    return volume.as_tensor().detach().reshape(-1, *shape[-3:]), affine


def replaced(volume: MetaTensor, voxels: torch.Tensor, *, synthetic: bool) -> MetaTensor:
    """`voxels` under a copy of `volume`'s metadata."""
    result = MetaTensor(voxels.reshape(volume.shape)).copy_meta_from(volume)
    result.meta[SYNTHETIC] = synthetic or bool(volume.meta.get(SYNTHETIC))
    return result
