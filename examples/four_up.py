"""Age the sample brain in the four-up view, probe a ventricle, and read the table and the checks.

python examples/four_up.py
"""

import napari_countersynth as cs  # isort: skip  # before napari, so that torch loads before Qt

import napari

scan = cs.load_sample()
viewer = napari.Viewer()
session = cs.explore(viewer, scan, age=28, sex="M")
session.view = "four-up"
session.age = 75
session.workspace.crosshair = (-9, -8, 21)  # RAS+ mm: the left lateral ventricle
session.show("volume_change")

reading = session.probe()
print(f"{reading.region}: moved by {reading.motion_mm.round(1)} mm, volume ×{reading.volume_change:.2f}")

session.numbers.wait()
for volume in session.numbers.volumes:
    print(f"{volume.name}: {volume.change_percent:+.0f}%")
for check in session.numbers.checks:
    print(f"{check.name}: {check.value}")

napari.run()
