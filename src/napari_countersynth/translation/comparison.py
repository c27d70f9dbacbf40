"""Set a synthetic contrast beside the real one."""

from dataclasses import dataclass, replace

import torch

from napari_countersynth.errors import InputError
from napari_countersynth.imaging.orientation import Reorientation
from napari_countersynth.imaging.scan import Scan
from napari_countersynth.imaging.volume import Volume
from napari_countersynth.translation.brain import find_brain
from napari_countersynth.translation.scores import Scores, in_brain_scores
from napari_countersynth.translation.slabs import MARGIN, bounding_box

MIN_OVERLAP = 0.85
"""Two scans of a brain that overlap by less are not in register."""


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
    stripped = found.unclipped()
    both = Volume(torch.stack([stripped.voxels[0], found.mask]), stripped.affine)
    truth, its_brain = both.on_grid(turn.shape, turn.affine)
    brain = (made > 0) & (its_brain > 0.5)
    truth = truth / its_brain.clamp(min=0.5)  # or interpolation would darken the edge
    if (share := overlap(Volume(made[None], turn.affine), stripped)) < MIN_OVERLAP:
        raise InputError(f"The two brains overlap by only {share:.0%}. Register the real scan to the source first.")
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


def overlap(first: Volume, second: Volume) -> float:
    """The share of the smaller of two stripped brains that lies in the other."""
    first, second = (Volume((brain.voxels > 0).float(), brain.affine).coarsened(3) for brain in (first, second))
    shared = torch.minimum(first.voxels, second.on_grid(first.voxels.shape[1:], first.affine)).sum()
    smaller_mm3 = min(float(brain.voxels.sum()) * brain.spacing_mm.prod() for brain in (first, second))
    return float(float(shared) * first.spacing_mm.prod() / smaller_mm3)
