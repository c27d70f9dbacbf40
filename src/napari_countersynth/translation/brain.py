from dataclasses import dataclass

from torch import Tensor

from napari_countersynth.imaging.volume import Volume, working_copy


@dataclass
class Brain:
    head: Volume
    mask: Tensor


def find_brain(scan, contrast=None, device=None):
    head = working_copy(scan)
    return Brain(head, head.voxels[0] > 0)
