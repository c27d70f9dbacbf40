"""Time the viewer, the API and the CLI beside MONAI's baselines, in one run. Keep the machine otherwise idle.

xvfb-run python benchmarks/inference.py [SCAN] [--device cuda] [--no-viewer]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from timing import PapersDesign, median_ms, monai_warp_ms, row, start_table

import napari_countersynth as cs
from napari_countersynth.devices import choose_device
from napari_countersynth.imaging.sample import SAMPLE_PATH

OWN = {"age": 28, "sex": "M"}


def ages(count: int) -> list[float]:
    """Over the whole slider, because larger changes take more steps to integrate."""
    return np.random.default_rng(0).permutation(np.linspace(18, 90, count)).tolist()


def memory_gb() -> float:
    return psutil.Process().memory_info().rss / 1e9


def time_viewer(path: Path, device: torch.device) -> float:
    """Print the viewer's rows, and give the slider's time."""
    import napari
    from qtpy.QtWidgets import QApplication

    from napari_countersynth.viewer.widget import dock

    viewer = napari.Viewer()
    QApplication.processEvents()
    start = time.perf_counter()
    session = cs.explore(viewer, cs.load(path), **OWN, device=device)
    session.wait()
    row("file to live slider, after imports", f"{time.perf_counter() - start:.1f} s")
    session.show("difference")
    slider = dock(viewer).setting_panel.controls["age"].slider

    def move(age: float) -> None:
        slider.setValue(age)
        session.wait()

    def paint(age: float) -> None:
        move(age)
        QApplication.processEvents()

    def step(index: int) -> None:
        viewer.dims.set_current_step(0, index)

    median_ms(paint, ages(20))
    before = memory_gb()
    slider_ms = median_ms(move, ages(1000))
    row("viewer memory before and after 1,000 moves", f"{before:.2f} GB, {memory_gb():.2f} GB")
    row("slider to updated layers, axial", f"{slider_ms:.1f} ms")
    row("the same, and painting", f"{median_ms(paint, ages(60)):.1f} ms")
    for view in ("coronal", "sagittal", "axial"):
        session.view = view
        if view != "axial":
            row(f"slider to updated layers, {view}", f"{median_ms(move, ages(200)):.1f} ms")
    for key in ("displacement", "volume_change", "arrows", "grid"):
        session.show(key)
        row(f"slider, with the {key.replace('_', ' ')} too", f"{median_ms(move, ages(60)):.1f} ms")
        session.show(key, False)

    move(75)
    slices = range(viewer.dims.current_step[0] - 30, viewer.dims.current_step[0] + 30)
    live_ms = median_ms(step, slices)
    for layer in session.layers.values():
        if layer.visible:
            layer.data = np.asarray(layer.data)
    row("step to the next slice", f"{live_ms:.1f} ms", f"{live_ms - median_ms(step, slices):+.1f} ms over plain arrays")
    viewer.close()
    return slider_ms


def time_generate(path: Path, device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as out:
        command = [Path(sys.executable).with_name("countersynth"), "generate", path, "--age", "28", "--sex", "M"]
        start = time.perf_counter()
        subprocess.run(
            [*command, "--to-age", "75", "--device", str(device), "--out", out], check=True, capture_output=True
        )
        row("`countersynth generate`, whole process", f"{time.perf_counter() - start:.1f} s")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, default=SAMPLE_PATH)
    parser.add_argument("--device")
    parser.add_argument("--no-viewer", action="store_true", help="skip what needs napari and a display")
    options = parser.parse_args()
    device = choose_device(options.device)
    start_table(device)
    slider_ms = None if options.no_viewer else time_viewer(options.scan, device)

    scan = cs.load(options.scan)
    subject = cs.Subject(scan, **OWN, device=device)
    design, cube = PapersDesign().to(device), torch.rand(1, 1, 128, 128, 128, device=device)
    monai_ms = monai_warp_ms(scan.data, device)
    paper_ms = median_ms(lambda age: design(cube, age / 90), ages(6))
    resident_ms = median_ms(lambda age: subject.counterfactual(age).warp.render("image"), ages(25))
    array_ms = median_ms(lambda age: subject.counterfactual(age).image, ages(25))
    row("MONAI's warp, " + " × ".join(map(str, scan.data.shape)), f"{monai_ms:.4g} ms")
    row(
        "the paper's design, one position",
        f"{paper_ms:.4g} ms",
        f"{paper_ms / slider_ms:.0f}× the axial slider" if slider_ms else "",
    )
    for what, ms in (("left on the device", resident_ms), ("as a NumPy array", array_ms)):
        row(
            f"whole volume, {what}",
            f"{ms:.3g} ms",
            f"{monai_ms / ms:.1f}× as fast as MONAI's warp, {paper_ms / ms:.0f}× the paper's design",
        )
    time_generate(options.scan, device)


if __name__ == "__main__":
    main()
