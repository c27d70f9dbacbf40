"""With asynchronous slicing, napari shows a layer's last slice until the next arrives, however old that is."""

from typing import Any

from napari.components import ViewerModel

from napari_countersynth.viewer.scan_layers import PLACEMENT_KEY


def slice_when_shown(viewer: ViewerModel) -> None:
    """From now on, one of our layers that was hidden comes back with the current setting and plane."""
    viewer.layers.events.connect(_on_layer_event)


def _on_layer_event(event: Any) -> None:
    if event.type == "visible":
        layer = event.sources[0]
        if layer.visible and not layer.loaded and PLACEMENT_KEY in layer.metadata:
            layer.set_view_slice()
            layer.events.set_data()
