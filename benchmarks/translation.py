"""Time translation through the API, the widget and the CLI, beside the paper's U-Net. Keep the machine otherwise idle.

xvfb-run python benchmarks/translation.py [T1_WITH_SKULL] [--device cuda] [--no-viewer]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import median_ms, row, start_table

import napari_countersynth as cs
from napari_countersynth.devices import choose_device
from napari_countersynth.imaging.sample import SAMPLE_PATH
from napari_countersynth.models.unet2d import PaperUNet
from napari_countersynth.translation.brain import find_brain
from napari_countersynth.translation.slabs import bounding_box


def paper_ms(shape: tuple[int, int, int], device: torch.device) -> float:
    """The network alone, on this many slices of this size."""
    unet = PaperUNet(1, 1, (64, 128, 256, 512, 512)).to(device, memory_format=torch.channels_last)
    batches = torch.rand(shape[0], 1, *shape[1:], device=device).split(4 if device.type == "cpu" else shape[0])
    with torch.inference_mode():
        return median_ms(lambda some: [unet(batch) for batch in some], [batches[:1], batches])


def time_widget(scan: cs.Scan, device: torch.device) -> None:
    import napari
    from qtpy.QtWidgets import QApplication

    from napari_countersynth.viewer.docking import docked
    from napari_countersynth.viewer.navigation import set_view
    from napari_countersynth.viewer.scan_layers import layer_for_scan
    from napari_countersynth.viewer.translation_widget import TranslationWidget

    viewer = napari.Viewer()
    layer = layer_for_scan(viewer, scan)
    docked(viewer, TranslationWidget, "Translation")
    for view in ("axial", "coronal"):
        set_view(viewer, view)
        QApplication.processEvents()
        start, first = time.perf_counter(), None
        session = cs.explore_translation(viewer, layer, device=device)
        while not session.ready:
            QApplication.processEvents()
            time.sleep(0.005)
            if first is None and "image" in session.layers and session.layers["image"]._slice.image.raw.any():
                first = time.perf_counter() - start
        whole = time.perf_counter() - start
        row(f"widget, {view}: first slice / all", f"{first or whole:.2f} / {whole:.2f} s")
    viewer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, default=SAMPLE_PATH)
    parser.add_argument("--device")
    parser.add_argument("--no-viewer", action="store_true")
    options = parser.parse_args()
    device, head = choose_device(options.device), cs.load(options.scan)
    start_table(device)
    made = cs.translate(head, device=device)
    stripped = cs.Scan(head.data * (made.data > 0), head.affine)

    whole = median_ms(lambda _: cs.translate(stripped, device=device), range(4))
    rows, columns, slices = (side.stop - side.start for side in bounding_box(find_brain(stripped).mask))
    published = paper_ms((slices, 256, 256), device)
    cropped = paper_ms((slices, rows + -rows % 32, columns + -columns % 32), device)
    comparison = (
        f"{published / whole:.1f} times the paper's U-Net; {cropped / whole:.1f} with that cropped to the brain"
    )
    row("`translate`, stripped", f"{whole:.0f} ms", comparison)
    prepared = cs.Translation(stripped, device=device)
    network = median_ms(lambda _: prepared.run(), range(3))
    row("of which the generator", f"{network:.0f} ms", f"{published / network:.1f}; {cropped / network:.1f}")
    row("with the skull", f"{median_ms(lambda _: cs.translate(head, device=device), range(3)) - whole:+.0f} ms")
    if not options.no_viewer:
        time_widget(stripped, device)
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("countersynth"), "translate", options.scan, "--to", "FLAIR"]
        start = time.perf_counter()
        subprocess.run(
            [*command, "--device", str(device), "--out", f"{folder}/flair.nii.gz"], check=True, capture_output=True
        )
        row("`countersynth translate`, with the skull", f"{time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
