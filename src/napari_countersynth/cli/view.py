"""`countersynth view`."""

import os
import sys
from argparse import Namespace

# torch comes first: on Windows, loading Qt before it is reported to break its DLLs.
from napari_countersynth.devices import choose_device
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.reading import load
from napari_countersynth.imaging.sample import SAMPLE_SETTING, load_sample
from napari_countersynth.models.bundle import load_model
from napari_countersynth.models.conditions import checked_values


def run_view(options: Namespace) -> None:
    model, device = load_model(options.model), choose_device(options.device)
    scan = load(options.scan, series=options.series) if options.scan else load_sample()
    given = checked_values(model.card.conditions, {"age": options.age, "sex": options.sex, **dict(options.own)})
    own = given if options.scan else SAMPLE_SETTING | given
    _require_display()

    import napari

    from napari_countersynth.viewer.widget import dock

    viewer = napari.Viewer(title="CounterSynth")
    # napari's default size leaves little canvas between two docks.
    *_, width, height = viewer.window.geometry()
    viewer.window.resize(max(width, 1366), max(height, 768))
    widget = dock(viewer)
    widget.overwrite = options.overwrite
    widget.offer(scan, own, model, device)
    napari.run()


def _require_display() -> None:
    """Without one, Qt aborts the process with a message about its plugins."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        raise InputError("There is no display to open napari on. `countersynth generate` needs none.")
