"""Read NIfTI and MGZ."""

import math
from pathlib import Path
from typing import IO

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.freesurfer import mghformat

from napari_countersynth.errors import InputError
from napari_countersynth.imaging.orientation import NO_ORIENTATION
from napari_countersynth.imaging.scan import Contents, volume_shape

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns
_BEST_GZIP_RATIO = 1032


def read_nifti(path: Path) -> Contents:
    image = nib.load(path)
    if not isinstance(image, nib.Nifti1Pair):
        raise InputError(NO_ORIENTATION)
    header, stored = image.header, image.dataobj
    assert isinstance(stored, ArrayProxy)
    affine = _nifti_affine(header)
    data = _voxels(Path(stored.file_like), stored.shape, stored.dtype, stored.offset, stored.slope, stored.inter)
    description = header["descrip"].item().decode("latin-1")
    return Contents(data, affine, description, int(header["sform_code"] or header["qform_code"]))


def read_mgh(path: Path) -> Contents:
    # nibabel's own loader would inflate the whole file for its footer, and put a default for a missing orientation.
    with _opened(path) as file:
        block = file.read(mghformat.header_dtype.itemsize)
    (fields,) = np.frombuffer(block, mghformat.header_dtype)
    if fields["version"] != 1:
        raise ValueError("it has no MGH header")
    if fields["goodRASFlag"] <= 0:
        raise InputError(NO_ORIENTATION)
    header = mghformat.MGHHeader(block)
    data = _voxels(path, header.get_data_shape(), header.get_data_dtype(), header.get_data_offset())
    return Contents(data, header.get_affine())


def _nifti_affine(header: nib.Nifti1Header) -> np.ndarray:
    """The sform if there is one, or else the qform, in millimetres."""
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


def _voxels(
    path: Path, sizes: tuple[int, ...], dtype: np.dtype, offset: int, slope: float = 1, intercept: float = 0
) -> np.ndarray:
    shape = volume_shape(sizes[:3], sizes[3:], dtype)
    if math.prod(shape) * dtype.itemsize > path.stat().st_size * (_BEST_GZIP_RATIO if _is_gzip(path) else 1):
        raise EOFError("it is too small for the voxels that its header announces")
    with _opened(path) as file:
        # Not memory-mapped, so that the scan does not change or vanish with its file.
        data = np.asarray(ArrayProxy(file, (shape, dtype, offset, slope, intercept), mmap=False))
        # gzip's checksum is tested only at the end.
        while _is_gzip(path) and file.read(2**20):
            pass
    return data


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".mgz")


def _opened(path: Path) -> IO[bytes]:
    """ISA-L inflates more than twice as fast as zlib."""
    return igzip.open(path) if _is_gzip(path) else path.open("rb")
