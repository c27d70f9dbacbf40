"""A BIDS cohort of the sample brain at several ages. It exercises the code, and teaches a model nothing."""

import numpy as np

import napari_countersynth as cs
from scans import rigid

PEOPLE = [
    ("01", 22, "F", "north", "train"),
    ("02", 35, "M", "south", "train"),
    ("03", 53, "M", "north", "train"),
    ("04", 61, "F", "south", "train"),
    ("05", 74, "M", "south", "train"),
    ("06", 45, "F", "north", "val"),
    ("07", 25, "M", "north", "test"),
    ("08", 48, "F", "south", "test"),
    ("09", 70, "M", "south", "test"),
]
FOLLOW_UP_AGE = 65
TINY = ["grid={shape=[24,32,24], spacing_mm=7.0}", "batch_size=2", "validations=2", "checkpoint_steps=1"]


def write_bids(subject, folder):
    """With no region maps. Person 07 has a follow-up, 10's scan is noise, and 11 has none."""

    def write(name, age, sex, seed):
        affine = rigid(np.random.default_rng(seed).uniform(-8, 8, 3)) @ subject.scan.affine
        cs.Scan(subject.counterfactual(age, sex).image, affine).save(folder / name)

    for label, age, sex, _, _ in PEOPLE:
        write(f"sub-{label}/ses-1/anat/sub-{label}_ses-1_T1w.nii", age, sex, int(label))
    write("sub-07/ses-2/anat/sub-07_ses-2_T1w.nii", FOLLOW_UP_AGE, "M", 0)
    (folder / "sub-07/sub-07_sessions.tsv").write_text(f"session_id\tage\nses-1\t25\nses-2\t{FOLLOW_UP_AGE}\n")
    noise = np.random.default_rng(0).random(subject.scan.data.shape)
    cs.Scan(noise, subject.scan.affine).save(folder / "sub-10/anat/sub-10_T1w.nii")
    rows = [*PEOPLE, ("10", 30, "F", "north", "train"), ("11", 30, "F", "north", "train")]
    lines = ["participant_id\tage\tsex\tScanner site\tsplit", *("sub-" + "\t".join(map(str, row)) for row in rows)]
    (folder / "participants.tsv").write_text("\n".join(lines))
    return folder


def train_arguments(cohort, out, *settings, recipe="anatomical", conditions=()):
    words = ["counterfactual", str(cohort.folder), "--recipe", recipe, "--out", str(out), "--device", "cpu"]
    words += [word for setting in (*TINY, *settings) for word in ("--set", setting)]
    return words + [word for condition in conditions for word in ("--condition", condition)]
