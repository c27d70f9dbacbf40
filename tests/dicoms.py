"""Write scans as a scanner does, with everything in the header that identifies a person."""

import random

import numpy as np
import pydicom
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import EnhancedMRImageStorage, ExplicitVRLittleEndian, MRImageStorage, generate_uid

IDENTITY = {
    "PatientName": "Quillfeather^Zebedee",
    "PatientID": "MRN7734219",
    "PatientBirthDate": "19810623",
    "StudyDate": "20150622",
    "AccessionNumber": "ACC5550123",
    "InstitutionName": "Nowhere Infirmary",
}
SECRETS = ["Quillfeather", "Zebedee", "7734219", "19810623", "1981-06-23", "20150622", "5550123", "Infirmary"]


def leaks(text):
    return [secret for secret in SECRETS if secret.casefold() in text.casefold()]


def write_series(folder, scan, *, enhanced=False, syntax=ExplicitVRLittleEndian, slope=1.0, **tags):
    """Returns the files in the order of the scan's slices. Their names are shuffled, and have no suffix."""
    folder.mkdir(parents=True, exist_ok=True)
    lps = np.diag([-1, -1, 1, 1]) @ scan.affine
    sizes = np.linalg.norm(lps[:3, :3], axis=0)
    stored = np.round((scan.data.T + 10 * (slope != 1)) / slope).astype(np.uint16)
    shared = {
        "PlaneOrientationSequence": {"ImageOrientationPatient": _decimals((lps[:3, :2] / sizes[:2]).T.ravel())},
        "PixelMeasuresSequence": {"PixelSpacing": _decimals(sizes[1::-1]), "SpacingBetweenSlices": f"{sizes[2]:.6f}"},
        "PixelValueTransformationSequence": {"RescaleSlope": slope, "RescaleIntercept": -10 * (slope != 1)},
    }
    places = [{"ImagePositionPatient": _decimals((lps @ [0, 0, index, 1])[:3])} for index in range(len(stored))]
    tags = {"SeriesNumber": 3, "SeriesDescription": "t1_mprage", "PatientAge": "033Y", "PatientSex": "M"} | tags
    tags = IDENTITY | {"Modality": "MR", "ImageType": ["ORIGINAL", "PRIMARY", "M"]} | tags
    tags.setdefault("StudyInstanceUID", generate_uid(entropy_srcs=[tags["PatientID"], tags["StudyDate"]]))
    tags.setdefault(
        "SeriesInstanceUID", generate_uid(entropy_srcs=[tags["StudyInstanceUID"], str(tags["SeriesNumber"])])
    )
    order = random.Random(0).sample(range(len(stored)), len(stored))
    prefix = f"IM{len(list(folder.iterdir())):04}"
    if enhanced:
        tags["SharedFunctionalGroupsSequence"] = [_dataset({macro: [_dataset(v)] for macro, v in shared.items()})]
        frames = [_dataset({"PlanePositionSequence": [_dataset(places[index])]}) for index in order]
        tags["PerFrameFunctionalGroupsSequence"] = frames
        return [_write(folder / prefix, tags | {"SOPClassUID": EnhancedMRImageStorage}, stored[order], syntax)]
    tags |= {name: value for macro in shared.values() for name, value in macro.items()} | {
        "SOPClassUID": MRImageStorage
    }
    return [
        _write(folder / f"{prefix}{name:04}", tags | place | {"InstanceNumber": index + 1}, stored[index], syntax)
        for index, (name, place) in enumerate(zip(order, places, strict=True))
    ]


def retag(file, **tags):
    header = pydicom.dcmread(file)
    header.update(tags)
    header.save_as(file)


def _decimals(numbers):
    return [f"{number:.6f}" for number in numbers]


def _dataset(tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def _write(path, tags, pixels, syntax):
    dataset = _dataset(tags)
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    if syntax.is_compressed:
        dataset.compress(syntax)
    else:
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path
