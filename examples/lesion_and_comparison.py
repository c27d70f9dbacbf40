"""Carry a label through ageing, flicker between before and after, and save the label with its volumes.

python examples/lesion_and_comparison.py OUT_FOLDER
"""

import sys

import napari_countersynth as cs  # isort: skip  # before napari, so that torch loads before Qt

import napari
import numpy as np

scan = cs.load_sample()
viewer = napari.Viewer()
session = cs.explore(viewer, scan, age=28, sex="M")
session.age = 75

# A ball beside the left ventricle stands in for a lesion. A file would do too: session.regions.use("aseg.mgz").
centre_mm = np.array([-22, -8, 26])
ball = np.linalg.norm(np.indices((15, 15, 15)) - 7, axis=0) <= 6
affine = np.eye(4)
affine[:3, 3] = centre_mm - 7
session.regions.use(cs.Scan(ball, affine))
session.workspace.crosshair = centre_mm
session.comparison.set("flicker", first="original", second="counterfactual")

session.numbers.wait()
(lesion,) = session.numbers.volumes
print(f"{lesion.name}: {lesion.before_ml:.2f} ml becomes {lesion.after_ml:.2f} ml")
session.regions.export(sys.argv[1])
session.wait()

napari.run()
