"""Read a .npz of aligned slices: an array (N, H, W) named for each contrast, and `subject` (N,)."""

import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from countersynth_training.cohorts.splits import drawn_splits
from napari_countersynth.errors import InputError
from napari_countersynth.translation.slabs import with_unit_median


def read_slices(path: Path, contrasts: Sequence[str], split: str) -> dict[str, list[dict[str, Tensor]]]:
    """For each subject in `split`, their slices as stacks of one. The split is drawn from the subjects' names."""
    try:
        with np.load(path) as archive:
            arrays = {name.upper(): archive[name] for name in archive.files}
        subjects, images = arrays["SUBJECT"].astype(str), np.stack([arrays[name] for name in contrasts], axis=1)
        if images.ndim != 4 or subjects.shape != images.shape[:1]:
            raise ValueError("their shapes do not fit")
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} must hold subject (N,), and (N, H, W) for {', '.join(contrasts)}: {error}") from error
    splits = drawn_splits(subjects.tolist(), seed=0)
    slices = defaultdict(list)
    for subject, its in zip(subjects.tolist(), torch.from_numpy(images.astype(np.float32)).nan_to_num(), strict=True):
        head = (its > 0.5 * its.mean((1, 2), keepdim=True)).any(0)
        if splits[subject] == split and head.any():
            slices[subject].append(
                {c: with_unit_median(image, head)[None] for c, image in zip(contrasts, its, strict=True)}
            )
    return dict(slices)
