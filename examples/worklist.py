"""Go through a cohort, give each case a verdict by its checks, and hand on the verdicts and a report.

python examples/worklist.py OUT_FOLDER
"""

import sys
from pathlib import Path

import napari_countersynth as cs  # isort: skip  # before napari, so that torch loads before Qt

import napari

# A cohort of two: the sample brain, and the same with every fourth slice only.
out, scan = Path(sys.argv[1]), cs.load_sample()
scan.save(out / "cohort/thin.nii")
cs.Scan(scan.data[:, :, ::4], scan.affine * [1, 1, 4, 1]).save(out / "cohort/thick.nii")
(out / "cohort/cases.csv").write_text("file,age,sex\nthin.nii,28,M\nthick.nii,28,M\n", encoding="utf-8")

viewer = napari.Viewer()
review = cs.open_worklist(viewer, out / "cohort", plan=cs.Plan(age=30, relative=True))
review.wait()
while review.open_cases():
    review.wait()
    review.session.numbers.wait()
    doubts = [f"{check.name}: {check.value}" for check in review.session.numbers.checks if check.passed is False]
    review.mark("unsure" if doubts else "accept", "; ".join(doubts))

review.worklist.export_csv(out / "verdicts.csv")
review.session.write_report(out / "last_case.html")
review.session.wait()

napari.run()
