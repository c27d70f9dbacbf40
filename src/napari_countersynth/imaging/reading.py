"""Read a scan in any format. NIfTI and MGZ are read here, and the others in modules of their own."""

import os
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.freesurfer import mghformat
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike, file_sha256, located
from napari_countersynth.imaging.itk_formats import read_metaimage, read_nrrd
from napari_countersynth.imaging.orientation import NO_ORIENTATION
from napari_countersynth.imaging.scan import SYNTHETIC_MARK, Scan, check_volume, marked_description

if TYPE_CHECKING:
    from napari_countersynth.imaging.dicom_series import Series

_ITK_READERS = {".nrrd": read_nrrd, ".nhdr": read_nrrd, ".mha": read_metaimage, ".mhd": read_metaimage}
SUFFIXES = (".nii", ".nii.gz", ".mgz", ".mgh", ".hdr", ".img", *_ITK_READERS)
"""Of the formats that hold a whole scan. DICOM files are told by their contents."""
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_DAMAGE = (
    ImageFileError,
    HeaderDataError,
    mghformat.MGHError,
    OSError,
    EOFError,
    zlib.error,
    ValueError,
    TypeError,
    LookupError,
)


def load(path: "PathLike | Series", *, series: int | str | None = None) -> Scan:
    """Read a 3D scan, keeping its axis order and intensity scale.

    `path` is a NIfTI, MGZ, NRRD or MetaImage file, a DICOM folder, any one file of a DICOM series, or an item of
    `list_series`. Where a folder holds several series, `series` is the number or description of the one to read.

    Example:
        >>> scan = load("t1.nii.gz")  # doctest: +SKIP
        >>> scan = load("dicom/", series=5)  # doctest: +SKIP
    """
    if not isinstance(path, str | os.PathLike):
        return _read_dicom(path, None)
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    try:
        if is_dicom(path):
            return _read_dicom(path, series)
        if path.is_dir():
            raise InputError("It is a folder with no DICOM files, not a scan.")
        if not path.name.lower().endswith(SUFFIXES):
            raise InputError(f"It is not a NIfTI or MGZ file, nor DICOM, NRRD or MetaImage ({', '.join(SUFFIXES)}).")
        if series is not None:
            raise InputError("It is not DICOM, so it has no series to choose from.")
        return _ITK_READERS.get(path.suffix.lower(), _read_nibabel)(path)
    except InputError as error:
        error.args = (f"{path}: {error}",)
        raise
    except _DAMAGE as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} cannot be read. It may be damaged, cut short or misnamed ({cause}).") from error


def is_dicom(path: Path) -> bool:
    """Whether `path` is a DICOM file, or a folder with some in it."""
    # Some scanners name their DICOM files .img.
    if path.is_file() and path.name.lower().endswith(SUFFIXES) and path.suffix.lower() != ".img":
        return False
    from napari_countersynth.imaging.dicom_headers import holds_dicom  # other formats need not wait for pydicom

    return holds_dicom(path)


def _read_dicom(source: "Path | Series", wanted: int | str | None) -> Scan:
    from napari_countersynth.imaging.dicom import read_series
    from napari_countersynth.imaging.dicom_series import choose_series, list_series

    return read_series(choose_series(list_series(source), wanted) if isinstance(source, Path) else source)


def _read_nibabel(path: Path) -> Scan:
    # Not memory-mapped, so that the scan does not change or vanish with its file.
    image = nib.load(path, mmap=False)
    if isinstance(image, nib.Nifti1Pair):
        affine = _nifti_affine(image)
        space_code = int(image.header["sform_code"] or image.header["qform_code"])
        text = image.header["descrip"].item().decode("latin-1")
    elif isinstance(image, nib.MGHImage) and _mgh_is_oriented(path):
        affine, space_code, text = image.affine, Scan.space_code, ""
    else:
        raise InputError(NO_ORIENTATION)
    shape = tuple(int(size) for size in image.shape)
    shape = shape[:3] + tuple(size for size in shape[3:] if size != 1)
    check_volume(shape, image.get_data_dtype())
    data = image.get_fdata(dtype=np.float32).reshape(shape)
    return Scan(
        data, affine, SYNTHETIC_MARK in text, located(path), file_sha256(path), space_code, marked_description(text)
    )


def _nifti_affine(image: nib.Nifti1Pair) -> np.ndarray:
    """The sform if there is one, or else the qform, in millimetres."""
    header = image.header
    if not header["sform_code"] and not header["qform_code"]:
        raise InputError(NO_ORIENTATION)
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
