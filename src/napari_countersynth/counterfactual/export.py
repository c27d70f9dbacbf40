"""The files that a counterfactual is saved as."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari_countersynth.files import staged
from napari_countersynth.imaging.scan import SYNTHETIC_MARK, write_nifti
from napari_countersynth.progress import Progress

if TYPE_CHECKING:
    from napari_countersynth.counterfactual.result import Counterfactual

_MAP_OF_FILE = {
    "counterfactual.nii.gz": "image",
    "difference.nii.gz": "difference",
    "jacobian.nii.gz": "jacobian",
    "displacement.nii.gz": "displacement",
}
NOTICE = "Synthetic images for research. Not a medical device, and no forecast for this person."
PROVENANCE_FILE = "provenance.json"
FILES = (*_MAP_OF_FILE, PROVENANCE_FILE)


def export(result: "Counterfactual", folder: Path, *, overwrite: bool, progress: Progress) -> None:
    scan = result.subject.scan
    with staged(folder, FILES, overwrite=overwrite, inputs=[scan.path]) as scratch:
        for index, (file, name) in enumerate(_MAP_OF_FILE.items()):
            progress(index / len(FILES), f"Writing {file}")
            data, description = getattr(result, name), f"{SYNTHETIC_MARK} {name}: {result.description}"
            image = scan.nifti(data[:, :, :, None] if name == "displacement" else data, description)
            if name == "displacement":
                image.header.set_intent("vector")
            write_nifti(image, scratch / file)
        progress(1.0, f"Writing {PROVENANCE_FILE}")
        (scratch / PROVENANCE_FILE).write_text(json.dumps(provenance(result), indent=2) + "\n", encoding="utf-8")


def provenance(result: "Counterfactual") -> dict[str, Any]:
    """How the result was made. The input's name is left out, because file names often identify people."""
    subject = result.subject
    scan, card = subject.scan, subject.model.card
    return {
        "synthetic": True,
        "notice": NOTICE,
        "version": version("napari-countersynth"),
        "model": {"name": card.name, "sha256": card.weights_sha256},
        "input": {
            "sha256": scan.file_sha256,
            "voxels_sha256": scan.voxels_sha256(),
            "synthetic": scan.synthetic,
        },
        "settings": {"subject": subject.own, "target": result.target, "extrapolated": result.extrapolated},
        "subject_sources": subject.own_sources,
        "alignment": {
            "match": subject.aligned.match,
            "world_from_template": subject.aligned.world_from_template.tolist(),
        },
        "device": subject.device.type,
    }
