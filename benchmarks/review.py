"""Time the four-up view and a worklist's steps, beside MONAI's warp, in one run. Keep the machine otherwise idle.

xvfb-run -s "-screen 0 1366x768x24" python benchmarks/review.py [SCAN] [--device cuda]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch  # isort: skip

import napari
from inference import OWN, ages
from qtpy.QtWidgets import QApplication
from timing import median_ms, monai_warp_ms, row, start_table

import napari_countersynth as cs
from napari_countersynth.devices import choose_device
from napari_countersynth.imaging.sample import SAMPLE_PATH
from napari_countersynth.viewer.widget import dock

CASES = 6


def time_four_up(session: cs.Session, monai_ms: float) -> None:
    slider = dock(session.viewer).setting_panel.controls["age"].slider

    def move(age: float) -> None:
        slider.setValue(age)
        session.wait()

    def paint(age: float) -> None:
        move(age)
        QApplication.processEvents()

    def settle() -> None:
        session.numbers.wait()
        session.workspace.surface.wait()
        QApplication.processEvents()

    def slider_row(what: str) -> None:
        session.wait()
        settle()
        ms = median_ms(move, ages(200))
        row(what, f"{ms:.1f} ms", f"MONAI's warp takes {monai_ms / ms:.0f} times as long")

    session.view = "four-up"
    slider_row("slider to three updated planes")
    row("the same, and painting", f"{median_ms(paint, ages(60)):.1f} ms")
    session.show("difference")
    slider_row("slider, with the difference too")
    session.show("difference", False)
    for mode in ("checkerboard", "side by side"):
        session.comparison.set(mode)
        slider_row(f"slider, {mode}")
    session.comparison.set("off")
    move(75)
    settle()
    centre = session.workspace.crosshair
    crosshair_ms = median_ms(lambda mm: setattr(session.workspace, "crosshair", centre + mm), range(-20, 20))
    row("crosshair to three updated planes", f"{crosshair_ms:.1f} ms")
    row("probe", f"{median_ms(lambda mm: session.probe(centre + mm), range(-20, 20)):.1f} ms")
    for what, part in (("3D pane", session.workspace.surface), ("table and checks", session.numbers)):
        ms = median_ms(lambda age, part=part: (move(age), part.wait()), ages(8))
        row(f"{what}, once the slider rests", f"{ms:.0f} ms")


def time_worklist(viewer: napari.Viewer, scan: cs.Scan, device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(CASES):
            scan.save(Path(folder, f"case{number}.nii"))
        rows = "".join(f"case{number}.nii,{OWN['age']},{OWN['sex']}\n" for number in range(CASES))
        Path(folder, "cases.csv").write_text(f"file,age,sex\n{rows}", encoding="utf-8")
        review = cs.open_worklist(viewer, folder, device=device)
        review.wait()
        preparing, stepping = [], []
        for _ in range(CASES - 1):
            start = time.perf_counter()
            review.preparing.wait()
            preparing.append(time.perf_counter() - start)
            QApplication.processEvents()
            start = time.perf_counter()
            review.mark("accept")
            review.wait()
            stepping.append(time.perf_counter() - start)
        row("verdict to the next case's planes", f"{1000 * statistics.median(stepping):.0f} ms")
        row("preparing the next case, in the background", f"{statistics.median(preparing):.1f} s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, default=SAMPLE_PATH)
    parser.add_argument("--device")
    options = parser.parse_args()
    device, scan = choose_device(options.device), cs.load(options.scan)
    start_table(device)
    monai_ms = monai_warp_ms(scan.data, device)

    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    session = cs.explore(viewer, scan, **OWN, device=device)
    session.wait()
    time_four_up(session, monai_ms)
    time_worklist(viewer, scan, device)
    viewer.close()


if __name__ == "__main__":
    main()
