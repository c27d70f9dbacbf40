"""Read NIfTI and MGZ files."""

import zlib
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer import mghformat
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike, file_sha256
from napari_countersynth.imaging.scan import SYNTHETIC_MARK, Scan, check_volume

SUFFIXES = (".nii", ".nii.gz", ".mgz", ".mgh", ".hdr", ".img")
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_NO_ORIENTATION = (
    "The header gives no orientation, so left cannot be told from right. "
    "Convert the scan again from its DICOM files, or set its sform."
)
_DAMAGE = (
    ImageFileError,
    HeaderDataError,
    mghformat.MGHError,
    OSError,
    EOFError,
    zlib.error,
    ValueError,
    TypeError,
    KeyError,
)


def load(path: PathLike) -> Scan:
    """Read a 3D NIfTI or MGZ file, keeping its axis order and intensity scale.

    Example:
        >>> scan = load("t1.nii.gz")  # doctest: +SKIP
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a scan." if path.is_dir() else f"{path} does not exist.")
    if not path.name.lower().endswith(SUFFIXES):
        raise InputError(f"{path} is not a NIfTI or MGZ file ({', '.join(SUFFIXES)}).")
    try:
        return _read(path)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except _DAMAGE as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} cannot be read. It may be damaged, cut short or misnamed ({cause}).") from error


def _read(path: Path) -> Scan:
    # Not memory-mapped, so that the scan does not change or vanish with its file.
    image = nib.load(path, mmap=False)
    if isinstance(image, nib.Nifti1Pair):
        affine = _nifti_affine(image)
        space_code = int(image.header["sform_code"] or image.header["qform_code"])
        synthetic = SYNTHETIC_MARK.encode() in image.header["descrip"].item()
    elif isinstance(image, nib.MGHImage) and _mgh_is_oriented(path):
        affine, space_code, synthetic = image.affine, Scan.space_code, False
    else:
        raise InputError(_NO_ORIENTATION)
    shape = tuple(int(size) for size in image.shape)
    shape = shape[:3] + tuple(size for size in shape[3:] if size != 1)
    check_volume(shape, image.get_data_dtype())
    data = image.get_fdata(dtype=np.float32).reshape(shape)
    return Scan(data, affine, synthetic, path.resolve(), file_sha256(path), space_code)


def _nifti_affine(image: nib.Nifti1Pair) -> np.ndarray:
    """The sform if there is one, or else the qform, in millimetres."""
    header = image.header
    if not header["sform_code"] and not header["qform_code"]:
        raise InputError(_NO_ORIENTATION)
    both = header["sform_code"] and header["qform_code"]
    if both and np.linalg.det(header.get_sform()) * np.linalg.det(header.get_qform()) < 0:
        raise InputError(
            "The header's qform and sform disagree about left and right. "
            "Copy the correct one over the other, for example with fslorient."
        )
    mm_per_unit = _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return np.diag([mm_per_unit] * 3 + [1]) @ header.get_best_affine()


def _mgh_is_oriented(path: Path) -> bool:
    """nibabel puts a default in place of a missing orientation, so the flag is read from the file."""
    with ImageOpener(str(path)) as file:
        header = np.frombuffer(file.read(mghformat.header_dtype.itemsize), mghformat.header_dtype)
    return bool(header["goodRASFlag"][0] > 0)
