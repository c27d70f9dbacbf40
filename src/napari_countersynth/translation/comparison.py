"""Set a synthetic contrast beside the real one."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from napari_countersynth.errors import InputError
from napari_countersynth.imaging.orientation import Reorientation
from napari_countersynth.imaging.scan import Scan
from napari_countersynth.imaging.volume import Volume
from napari_countersynth.translation.brain import find_brain
from napari_countersynth.translation.scores import Scores, in_brain_scores
from napari_countersynth.translation.slabs import MARGIN, bounding_box

_MIN_OVERLAP = 0.85


@dataclass(frozen=True)
class Agreement:
    error: Scan
    """Synthetic minus real, each scaled to a median of 1 where both show the brain."""
    scores: Scores


def compare(synthetic: Scan, real: Scan, contrast: str | None) -> Agreement:
    """`real` is stripped, checked to be of this `contrast`, and placed by its affine. It is not registered."""
    if not isinstance(real, Scan) or real.synthetic:
        raise InputError("Compare with a real scan. This one is synthetic, or is not a Scan.")
    try:
        found = find_brain(real, contrast)
    except InputError as error:
        raise InputError(f"The real scan cannot be compared. {error}") from None
    turn = Reorientation(synthetic.affine, synthetic.data.shape, "RAS")
    made = torch.from_numpy(turn.apply(synthetic.data).copy())
    both = Volume(torch.stack([found.unclipped().voxels[0], found.mask]), found.head.affine)
    truth, its_brain = both.on_grid(turn.shape, turn.affine)
    brain = (made > 0) & (its_brain > 0.5)
    truth = truth / its_brain.clamp(min=0.5)  # or interpolation would darken the edge
    smaller = min(float((made > 0).sum()), float(found.mask.sum()) * _voxel_ratio(found.head.affine, turn.affine))
    if (overlap := float(brain.sum()) / smaller) < _MIN_OVERLAP:
        raise InputError(f"The two brains overlap by only {overlap:.0%}. Register the real scan to the source first.")
    box = bounding_box(brain, MARGIN)
    difference = (made / made[brain].median() - truth / truth[brain].median()) * brain
    return Agreement(
        replace(
            synthetic,
            data=turn.undo(difference.numpy()).copy(order="K"),
            description=f"error of {synthetic.description}",
        ),
        in_brain_scores(made[box], truth[box], brain[box]),
    )


def _voxel_ratio(first: np.ndarray, second: np.ndarray) -> float:
    return float(abs(np.linalg.det(first) / np.linalg.det(second)))
