"""Small paired cohorts, painted from the template's tissue maps, and a recipe that trains on them in a moment."""

import numpy as np
import torch

from napari_countersynth import Scan
from napari_countersynth.imaging.template import Grid, template_on

# CSF, grey matter and white matter.
LEVELS = {"T1": (0.25, 0.7, 1.0), "T2": (2.6, 1.25, 0.85), "FLAIR": (0.2, 1.15, 0.88)}
TINY_RECIPE = """
name = "tiny"
contrasts = ["T1", "T2"]
rounds = 3
epochs = 2
batch = 2
crop_mm = 192
learning_rate = 3e-3
discriminator_widths = [4, 8]
design = { widths = [4, 8], spacing_mm = 12, slices = 1 }
affine_loss = { heads = ["rotation"], views = 1 }
clipping = { slices = 1 }
"""


def painted_brain(contrast, seed=0, spacing_mm=3.0):
    """A stripped brain. Scans with one seed are in register."""
    grid = Grid(shape=tuple(round(mm / spacing_mm) for mm in (168, 204, 168)), spacing_mm=spacing_mm)
    maps, rng = template_on(grid), np.random.default_rng(seed)
    shares = torch.stack([(1 - maps.grey - maps.white).clamp(min=0), maps.grey, maps.white]) ** 2
    image = np.tensordot(LEVELS[contrast], (shares / shares.sum(0)).numpy(), 1)
    image = image * rng.normal(1, 0.02, image.shape) * (maps.outside_mm < 0).numpy()
    size = np.diag([*rng.uniform(0.88, 0.95, 3), 1])
    return Scan(100 * image, size @ grid.template_from_voxel)


def write_pairs(folder, patients, contrasts=("T1", "T2"), first=0):
    """A BIDS folder without a table."""
    for number in range(first, first + patients):
        for contrast in contrasts:
            suffix = contrast if contrast == "FLAIR" else f"{contrast}w"
            path = folder / f"sub-{number:02}" / "anat" / f"sub-{number:02}_{suffix}.nii"
            painted_brain(contrast, seed=number).save(path)
    return folder


def write_slices(path, patients):
    """An archive of slices, which is far quicker to read than scans when many patients are needed."""
    rng = np.random.default_rng(0)
    pair = [painted_brain(contrast).data[::4, 6:62:4, 30] for contrast in ("T1", "T2")]
    t1, t2 = (image * rng.normal(1, 0.05, (patients, *image.shape)) for image in pair)
    np.savez(path, t1=t1, t2=t2, subject=[f"P{number}" for number in range(patients)])
    return path


def write_recipe(folder):
    (folder / "tiny.toml").write_text(TINY_RECIPE)
    return folder / "tiny.toml"
