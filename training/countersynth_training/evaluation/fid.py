"""The Fréchet distance between features of real and counterfactual planes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from monai.networks.nets import resnet18
from torch import Tensor

from countersynth_training.pictures import THROUGH_THE_VENTRICLES, upright_plane
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.normalisation import MAX_INTENSITY

_SLICE_OFFSETS = (-8, -4, 0, 4, 8)
_IMAGENET_MEAN, _IMAGENET_DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class PlaneFeatures:
    """An ImageNet ResNet-18's pooled features. Distances under it cannot be compared with Inception's."""

    def __init__(self, source: str) -> None:
        # MONAI's ResNet has timm's layer names under these options, and needs no torchvision.
        self._network = resnet18(spatial_dims=2, conv1_t_stride=2, bias_downsample=False, feed_forward=False).eval()
        try:
            weights = safetensors.torch.load_file(
                source if Path(source).is_file() else hf_hub_download(source, "model.safetensors")
            )
            self._network.load_state_dict(
                {name: tensor for name, tensor in weights.items() if not name.startswith("fc.")}
            )
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(
                f"The FID network '{source}' cannot be loaded as a ResNet-18 ({type(error).__name__}). "
                "Offline, give the path of its safetensors file, or --fid-network none."
            ) from error

    @torch.no_grad()
    def __call__(self, view: Tensor) -> np.ndarray:
        """Features (3 planes, slices, 512) of slices around the ventricles, at the paper's 128 × 128."""
        features = []
        for axis, share in enumerate(THROUGH_THE_VENTRICLES):
            centre = int(share * view.shape[1 + axis])
            slices = torch.stack([upright_plane(view[0], axis, centre + offset) for offset in _SLICE_OFFSETS])
            grey = F.interpolate(slices[:, None] / MAX_INTENSITY, (128, 128), mode="bilinear")
            features.append(self._network((grey - _IMAGENET_MEAN) / _IMAGENET_DEVIATION))
        return torch.stack(features).double().numpy()


class Gaussian(NamedTuple):
    mean: np.ndarray
    root: np.ndarray
    """R, with RᵀR the covariance, and no more rows than it needs."""

    @classmethod
    def fit(cls, rows: np.ndarray) -> "Gaussian":
        centred = (rows - rows.mean(0)) / (len(rows) - 1) ** 0.5
        return cls(rows.mean(0), centred if len(rows) <= rows.shape[1] else np.linalg.qr(centred).R)


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    """The trace of the root of the covariances' product is taken as the nuclear norm of their roots' product.

    That holds for singular covariances too, which a small cohort always gives.
    """
    spread = np.square(a.root).sum() + np.square(b.root).sum() - 2 * np.linalg.svdvals(a.root @ b.root.T).sum()
    return float(np.square(a.mean - b.mean).sum() + spread)
