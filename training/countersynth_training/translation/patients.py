"""A site's patients, prepared once and read from disk as they are drawn. No patient affects another's preparation."""

import hashlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from countersynth_training.translation.discovery import list_visits
from countersynth_training.translation.recipe import Recipe
from countersynth_training.translation.slice_archive import read_slices
from napari_countersynth.errors import InputError
from napari_countersynth.files import staged_file
from napari_countersynth.imaging.reading import load
from napari_countersynth.imaging.volume import Volume
from napari_countersynth.translation.brain import find_brain
from napari_countersynth.translation.scores import intensity_range
from napari_countersynth.translation.slabs import MARGIN, bounding_box, plane_shape, resized_slices


@dataclass(frozen=True, eq=False)
class Visit:
    stacks: Mapping[str, Tensor]
    """By contrast, all on one grid."""
    slice_spacing_mm: float

    @cached_property
    def ranges(self) -> dict[str, float]:
        return {contrast: intensity_range(stack[stack > 0].float()) for contrast, stack in self.stacks.items()}

    @cached_property
    def volume_below(self) -> np.ndarray:
        """The share of the brain up to and including each slice."""
        areas = next(iter(self.stacks.values())).count_nonzero((1, 2)).double()
        return (areas.cumsum(0) / areas.sum()).numpy()


@dataclass(frozen=True, eq=False)
class Patient:
    name: str
    visits: list[Visit]

    def has(self, contrast: str) -> bool:
        return any(contrast in visit.stacks for visit in self.visits)


def read_patients(
    data: Path, recipe: Recipe, cache: Path, table: Path | None = None, split: str = "train"
) -> list[Patient]:
    """The patients in a folder of scans, or in a .npz of slices. Scans that cannot be used are listed and left out."""
    if data.suffix.lower() == ".npz":
        slices = read_slices(data, recipe.contrasts, split)
        if recipe.design.scaling == "slice":
            raise InputError("An archive of slices is scaled by its medians: --set 'design.scaling=\"volume\"'.")
        return [Patient(name, [Visit(stacks, 1.0) for stacks in its]) for name, its in slices.items()]
    listing = list_visits(data, recipe.contrasts, table, split)
    patients = []
    for name, its_visits in tqdm(listing.visits.items(), "Preparing", unit="patient", delay=2, disable=None):
        visits = []
        for paths in its_visits:
            try:
                visits.append(_cached({c: paths[c] for c in recipe.contrasts if c in paths}, recipe, cache))
            except InputError as error:
                listing.problems.append((name, str(error)))
        patients += [Patient(name, visits)] if visits else []
    for name, why in listing.problems:
        print(f"Left out {name}: {why}", file=sys.stderr)
    if not patients:
        raise InputError(
            f"{data} has no usable {split} scans. A file's name must hold one of: {', '.join(recipe.contrasts)}."
        )
    return patients


def _cached(paths: Mapping[str, Path], recipe: Recipe, cache: Path) -> Visit:
    sources = [(c, str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for c, path in paths.items()]
    key = hashlib.sha256(
        repr((sources, recipe.design.spacing_mm, recipe.design.scaling, recipe.check_contrast)).encode()
    ).hexdigest()[:24]
    file = cache / f"{key}.safetensors"
    if not file.is_file():
        visit = _prepared(paths, recipe)
        tensors = {contrast: stack.half().contiguous() for contrast, stack in visit.stacks.items()}
        with staged_file(file, overwrite=True) as scratch:
            safetensors.torch.save_file(tensors | {"spacing": torch.tensor(visit.slice_spacing_mm)}, scratch)
    stored = safetensors.torch.load_file(file)  # memory-mapped
    return Visit({contrast: stored[contrast] for contrast in paths}, float(stored["spacing"]))


def _prepared(paths: Mapping[str, Path], recipe: Recipe) -> Visit:
    """Each contrast stripped and scaled, and placed by its affine on the first one's grid."""
    design, brains = recipe.design, {}
    for contrast, path in paths.items():
        scan = load(path)
        if scan.synthetic:
            raise InputError(f"{path.name} is synthetic.")
        try:
            brain = find_brain(scan, contrast if recipe.check_contrast else None)
        except InputError as error:
            raise InputError(f"{path.name}: {error}") from None
        brains[contrast] = Volume(brain.scaled(design)[None], brain.head.affine)
    first = next(iter(brains.values()))
    box = bounding_box(first.voxels[0] > 0, MARGIN)
    stacks = {}
    for contrast, volume in brains.items():
        stack = volume.on_grid(first.voxels.shape[1:], first.affine)[0][box].permute(2, 0, 1)
        if stack.count_nonzero() < 0.3 * first.voxels.count_nonzero():
            raise InputError(f"{paths[contrast].name} lies far from the other contrasts. Register them roughly first.")
        stacks[contrast] = resized_slices(stack, plane_shape(stack.shape[1:], first.spacing_mm[:2].tolist(), design))
    return Visit(stacks, float(first.spacing_mm[2]))
