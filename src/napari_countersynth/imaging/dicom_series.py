"""Sort DICOM files into series, by their headers alone. File names and their order mean nothing."""

import hashlib
import itertools
import os
import struct
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydicom
from pydicom.errors import BytesLengthException, InvalidDicomError
from pydicom.misc import is_dicom
from pydicom.uid import ImplicitVRLittleEndian

from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike, files_under
from napari_countersynth.progress import Progress, silent

MAX_FILES = 200_000
DAMAGE = (
    InvalidDicomError,
    BytesLengthException,
    OSError,
    EOFError,
    struct.error,
    zlib.error,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
)
"""What pydicom raises for a broken file."""

_SUFFIXES = (".dcm", ".dicom", ".ima")
_MAX_LOCALISER_SLICES = 7
_FILES_TO_PEEK_AT = 2000


@dataclass(frozen=True)
class Slice:
    """One image: a whole file, or a frame of an enhanced one. Lengths are in LPS millimetres."""

    file: Path
    frame: int
    position: tuple[float, ...]
    slope: float
    intercept: float
    instance: int | None


@dataclass(frozen=True, eq=False)
class Series:
    """Parallel slices of one contrast. Its description is free text, so it is for choosing by and is never saved."""

    number: str
    """The scanner's series number, with .1, .2 and so on where several series share it, as echoes do."""
    description: str
    shape: tuple[int, int]
    """Columns and rows."""
    derived: bool
    """Whether it was computed from another series, as a reformat is."""
    key: str = field(repr=False)
    """A hash that stands for the series, and tells nothing of the person."""
    study: str = field(repr=False)
    directions: tuple[float, ...] = field(repr=False)
    pixel_mm: tuple[float, ...] = field(repr=False)
    """From row to row, and from column to column."""
    stated_step_mm: float | None = field(repr=False)
    slices: list[Slice] = field(repr=False)

    @property
    def files(self) -> list[Path]:
        return sorted({each.file for each in self.slices})

    @property
    def is_volume(self) -> bool:
        return len(self.slices) > _MAX_LOCALISER_SLICES

    def __str__(self) -> str:
        size = " × ".join(map(str, (*self.shape, len(self.slices))))
        return f"{self.number}: {self.description or 'no description'} ({size})"


class SeveralSeries(InputError):
    """A folder that needs a choice. Pass one of `series` to `load`."""

    def __init__(self, series: Sequence[Series]) -> None:
        listed = "; ".join(map(str, series))
        super().__init__(f"The folder holds {len(series)} series. Choose one by number (--series, series=): {listed}")
        self.series = list(series)


def is_dicom_file(path: Path) -> bool:
    """By its suffix, or by the mark inside it, since scanners and archives often give none."""
    return path.suffix.lower() in _SUFFIXES or (os.access(path, os.R_OK) and path.is_file() and is_dicom(path))


def holds_dicom(path: Path) -> bool:
    """Quick enough to ask of anything that is dropped on the viewer."""
    files = itertools.islice(files_under(path), _FILES_TO_PEEK_AT) if path.is_dir() else [path]
    return any(map(is_dicom_file, files))


def list_series(path: PathLike, *, progress: Progress = silent) -> list[Series]:
    """The series in a DICOM folder and its subfolders, without localisers unless there is nothing else."""
    path = Path(path).expanduser().resolve()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    series = sort_into_series(files_under(path) if path.is_dir() else _files_around(path), progress)
    if path.is_file() and path.name.upper() != "DICOMDIR":
        series = [each for each in series if each.key in series_keys(path)]
    return [each for each in series if each.is_volume] or series


def choose_series(series: Sequence[Series], wanted: int | str | None) -> Series:
    """The one with that number or description, or else the only one."""
    if not series:
        raise InputError("It holds no readable DICOM slices with a position and an orientation.")
    name = str(wanted).strip().casefold()
    named = [s for s in series if name in (s.number, s.number.partition(".")[0], s.description.casefold())]
    matches = series if wanted is None else named
    if not matches:
        raise InputError(f"It has no series '{wanted}'. It has: {'; '.join(map(str, series))}")
    if len(matches) > 1:
        raise SeveralSeries(matches)
    return matches[0]


def series_keys(file: Path) -> set[str]:
    """The series that one file has slices of."""
    return {each.key for each in sort_into_series([file])}


def sort_into_series(files: Iterable[Path], progress: Progress = silent) -> list[Series]:
    """Files that are not DICOM images are passed over. A damaged one shows later, as a missing slice."""
    paths = list(itertools.islice(files, MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise InputError(f"The folder holds more than {MAX_FILES:,} files. Open a part of it.")
    fields: dict[tuple, dict[str, Any]] = {}
    slices: dict[tuple, dict[tuple, Slice]] = defaultdict(dict)
    for index, path in enumerate(paths):
        if index % 100 == 0:
            progress(index / len(paths), "Reading DICOM headers")
        if not is_dicom_file(path):
            continue
        try:
            with opened(path) as header:
                for kind, frame, image in _frames(header, path):
                    if kind not in fields:
                        fields[kind] = _series_fields(header, frame, kind)
                    # A second copy of a file is the same slice.
                    slices[kind].setdefault((header.get("SOPInstanceUID"), image.frame, image.position), image)
        except DAMAGE:
            continue
    by_number = defaultdict(list)
    for kind in sorted(fields):
        by_number[fields[kind].pop("number")].append(kind)
    return [
        Series(f"{number}.{part}" if len(kinds) > 1 else str(number), slices=[*slices[kind].values()], **fields[kind])
        for number, kinds in sorted(by_number.items())
        for part, kind in enumerate(sorted(kinds, key=lambda kind: -len(slices[kind])), start=1)
    ]


@contextmanager
def opened(path: Path) -> Iterator[pydicom.FileDataset]:
    """A file's header. Its pixels are read when they are asked for."""
    # pydicom's warnings quote the values that it finds fault with, and those may be names or dates.
    with warnings.catch_warnings(action="ignore"):
        header = pydicom.dcmread(path, defer_size=4096, force=True)
        header.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian)  # the standard's default
        yield header


class _Frame:
    """Looks up one frame's attributes: in its own functional groups, the shared ones, and then the file's header."""

    def __init__(self, header: pydicom.Dataset, groups: Sequence[pydicom.Dataset]) -> None:
        self._header, self._groups = header, groups

    def get(self, macro: str, keyword: str, default: Any = None) -> Any:
        places = [item for group in self._groups for item in group.get(macro) or ()] + [self._header]
        return next((value for place in places if (value := place.get(keyword)) not in (None, "")), default)

    def numbers(self, macro: str, keyword: str) -> tuple[float, ...]:
        return tuple(map(float, self.get(macro, keyword, ())))


def _files_around(file: Path) -> Iterable[Path]:
    return files_under(file.parent) if file.name.upper() == "DICOMDIR" else sorted(file.parent.iterdir())


def _frames(header: pydicom.Dataset, path: Path) -> Iterator[tuple[tuple, _Frame, Slice]]:
    """Each placed slice, with what it shares with the rest of its series."""
    shared, own = header.get("SharedFunctionalGroupsSequence") or (), header.get("PerFrameFunctionalGroupsSequence")
    if int(header.get("NumberOfFrames") or 1) != len(own or [None]):
        return
    instance = None if own else header.get("InstanceNumber")
    for index, frame in enumerate([_Frame(header, [each, *shared]) for each in own] if own else [_Frame(header, [])]):
        position = frame.numbers("PlanePositionSequence", "ImagePositionPatient")
        directions = frame.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
        pixel_mm = frame.numbers("PixelMeasuresSequence", "PixelSpacing")
        if (len(position), len(directions), len(pixel_mm)) != (3, 6, 2):
            continue
        kind = (
            str(header.get("SeriesInstanceUID")),
            float(frame.get("MREchoSequence", "EffectiveEchoTime") or header.get("EchoTime") or 0),
            str(frame.get("MRImageFrameTypeSequence", "FrameType") or header.get("ImageType")),
            (int(header.Columns), int(header.Rows)),
            # Coarsely, since the last digits differ from slice to slice. The odd offset keeps 0.5 off a boundary.
            tuple(round(20 * cosine + 0.037) for cosine in directions),
        )
        slope = float(frame.get("PixelValueTransformationSequence", "RescaleSlope", 1))
        intercept = float(frame.get("PixelValueTransformationSequence", "RescaleIntercept", 0))
        yield kind, frame, Slice(path, index, position, slope, intercept, instance)


def _series_fields(header: pydicom.Dataset, frame: _Frame, kind: tuple) -> dict[str, Any]:
    _, _, image_type, shape, _ = kind
    return {
        "number": int(header.get("SeriesNumber") or 0),
        "description": " ".join(str(header.get("SeriesDescription") or header.get("ProtocolName") or "").split()),
        "shape": shape,
        "derived": "DERIVED" in image_type,
        "key": _hashed(kind),
        "study": _hashed((header.get("StudyInstanceUID"), header.get("PatientID"))),
        "directions": frame.numbers("PlaneOrientationSequence", "ImageOrientationPatient"),
        "pixel_mm": frame.numbers("PixelMeasuresSequence", "PixelSpacing"),
        "stated_step_mm": abs(float(frame.get("PixelMeasuresSequence", "SpacingBetweenSlices", 0))) or None,
    }


def _hashed(values: tuple) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
