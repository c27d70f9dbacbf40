"""A volume and where it lies in the world."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import nibabel as nib
import numpy as np

from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike, staged_file, stem

SYNTHETIC_MARK = "SYNTHETIC"
MAX_VOXELS = 640**3  # a 0.5 mm head has about 512 × 512 × 400
_SCANNER_SPACE = 1


@dataclass(frozen=True, eq=False)
class Scan:
    """A 3D image: float32 `data` in the file's own axis order, and an `affine` from voxels to RAS+ mm.

    Example:
        >>> Scan(np.zeros((10, 20, 30)), np.diag([2.0, 2.0, 2.0, 1.0])).voxel_size_mm
        array([2., 2., 2.])
    """

    data: np.ndarray = field(repr=False)
    affine: np.ndarray
    synthetic: bool = False
    path: Path | None = None
    file_sha256: str | None = None
    space_code: int = _SCANNER_SPACE
    """NIfTI's code for the frame that `affine` leads to."""
    description: str = ""
    """What a synthetic scan shows, such as "FLAIR from T1". It is saved in the header, after the mark."""
    label: str | None = None
    """What to call a scan whose file names must not be shown, as DICOM's often hold a name or an ID."""

    def __post_init__(self) -> None:
        data = np.asarray(self.data)
        check_volume(data.shape, data.dtype)
        object.__setattr__(self, "affine", _checked_affine(self.affine))
        object.__setattr__(self, "data", _finite(data.astype(np.float32, copy=False)))

    @property
    def name(self) -> str:
        """What a layer is called."""
        return self.label or (stem(self.path) if self.path else "scan")

    @property
    def voxel_size_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def voxels_sha256(self) -> str:
        """Of the float32 voxels, first axis fastest."""
        return hashlib.sha256(np.asfortranarray(self.data).T.data).hexdigest()

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a float32 NIfTI file whose header holds only the geometry and any synthetic mark."""
        path = Path(path).expanduser()
        check_nifti_name(path)
        with staged_file(path, overwrite=overwrite, inputs=[self.path]) as scratch:
            mark = f"{SYNTHETIC_MARK} {self.description}".strip() if self.synthetic else ""
            self.nifti(self.data, mark).to_filename(scratch)

    def nifti(self, data: np.ndarray, description: str) -> nib.Nifti1Image:
        """`data`, which lies on this scan's grid, under a fresh header."""
        image = nib.Nifti1Image(data, self.affine)
        image.set_sform(self.affine, self.space_code)
        directions = self.affine[:3, :3] / self.voxel_size_mm
        # A qform cannot hold shear, and a wrong one is worse than none.
        if np.allclose(directions.T @ directions, np.eye(3), atol=1e-4):
            image.set_qform(self.affine, self.space_code)
        image.header.set_xyzt_units("mm")
        image.header["descrip"] = description.encode("ascii", "replace")
        return image


def marked_description(text: str) -> str:
    """What a header says after the synthetic mark, if it starts with that."""
    return text.removeprefix(SYNTHETIC_MARK).strip() if text.startswith(f"{SYNTHETIC_MARK} ") else ""


def check_nifti_name(path: Path) -> None:
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        raise InputError(f"Scans are saved as .nii or .nii.gz, not as '{path.name}'.")


def check_volume(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse what is not one 3D volume of real numbers within the size limit."""
    size = " × ".join(map(str, shape))
    if len(shape) > 3:
        raise InputError(f"The image is a series ({size}). Give one 3D volume.")
    if len(shape) < 3 or min(shape) < 2:
        raise InputError(f"The image is not 3D ({size}). Give a whole volume.")
    if np.prod(shape, dtype=float) > MAX_VOXELS:
        raise InputError(f"The image is too large ({size}). The limit is {MAX_VOXELS:,} voxels.")
    if dtype.kind not in "biuf":
        raise InputError(f"The image holds colour or complex voxels ({dtype}). Give a magnitude image.")


def _checked_affine(affine: np.ndarray) -> np.ndarray:
    affine = np.array(affine, dtype=float)
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise InputError(f"The affine must be an invertible 4 × 4 matrix, not {affine.tolist()}.")
    return affine


def _finite(data: np.ndarray) -> np.ndarray:
    """NaN and infinity stand for background; left in, they would spread through interpolation."""
    return data if np.isfinite(data).all() else np.nan_to_num(data, nan=0, posinf=0, neginf=0)
