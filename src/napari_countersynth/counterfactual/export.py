"""The files that a counterfactual is saved as."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_countersynth.files import staged
from napari_countersynth.imaging.scan import SYNTHETIC_MARK
from napari_countersynth.progress import Progress

if TYPE_CHECKING:
    from napari_countersynth.counterfactual.result import Counterfactual

_MAP_OF_FILE = {
    "counterfactual.nii.gz": "image",
    "difference.nii.gz": "difference",
    "jacobian.nii.gz": "jacobian",
    "displacement.nii.gz": "displacement",
}
PROVENANCE_FILE = "provenance.json"
FILES = (*_MAP_OF_FILE, PROVENANCE_FILE)


def export(result: "Counterfactual", folder: Path, *, overwrite: bool, progress: Progress) -> None:
    scan = result.subject.scan
    # zlib releases the interpreter's lock, so one file compresses while the next map is computed.
    with (
        staged(folder, FILES, overwrite=overwrite, inputs=[scan.path]) as scratch,
        ThreadPoolExecutor() as pool,
    ):
        writes = []
        for index, (file, name) in enumerate(_MAP_OF_FILE.items()):
            progress(0.15 * index, f"Computing {file}")
            data = getattr(result, name)
            is_vector = data.ndim == 4
            image = scan.nifti(
                data[:, :, :, None] if is_vector else data, f"{SYNTHETIC_MARK} {name}: {result.description}"
            )
            if is_vector:
                image.header.set_intent("vector")
            writes.append(pool.submit(image.to_filename, scratch / file))
        (scratch / PROVENANCE_FILE).write_text(json.dumps(provenance(result), indent=2) + "\n", encoding="utf-8")
        for index, write in enumerate(writes):
            progress(0.6 + 0.1 * index, "Writing")
            write.result()
        progress(1.0, "Writing")


def provenance(result: "Counterfactual") -> dict[str, Any]:
    """How the result was made. The input's name is left out, because file names often identify people."""
    subject = result.subject
    scan, card = subject.scan, subject.model.card
    return {
        "synthetic": True,
        "notice": "Synthetic images for research. Not a medical device, and no forecast for this person.",
        "version": version("napari-countersynth"),
        "model": {"name": card.name, "sha256": card.weights_sha256},
        "input": {
            "sha256": scan.file_sha256,
            "voxels_sha256": hashlib.sha256(np.asfortranarray(scan.data).T.data).hexdigest(),
            "synthetic": scan.synthetic,
        },
        "settings": {"subject": subject.own, "target": result.target, "extrapolated": result.extrapolated},
        "alignment": {
            "match": subject.aligned.match,
            "world_from_template": subject.aligned.world_from_template.tolist(),
        },
        "device": subject.device.type,
    }
