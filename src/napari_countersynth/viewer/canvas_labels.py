"""Text on the canvas: which way is which, and what is synthetic."""

from typing import Any

from napari.components import ViewerModel
from napari.components.overlays import TextOverlay
from napari.layers import Image

from napari_countersynth.imaging.scan import SYNTHETIC_MARK
from napari_countersynth.viewer.live_array import LiveArray
from napari_countersynth.viewer.navigation import edge_letters
from napari_countersynth.viewer.scan_layers import is_synthetic

_EDGES = ("top_center", "bottom_center", "middle_left", "middle_right")


class CanvasLabels:
    """Orientation letters at the edges, and a caption whenever a synthetic layer is visible."""

    def __init__(self, viewer: ViewerModel) -> None:
        self.viewer = viewer
        self._letters = [self._overlay(edge, edge, size=14) for edge in _EDGES]
        self._caption = self._overlay("caption", "top_left", size=10)
        self._live_caption = SYNTHETIC_MARK
        camera, dims, layers = viewer.scene.camera.events, viewer.dims.events, viewer.layers.events
        for event in (camera.orientation, camera.angles, dims.order, dims.ndisplay, layers.removed, layers.reordered):
            event.connect(self._update)
        layers.inserted.connect(self._on_inserted)
        for layer in viewer.layers:
            self._watch(layer)

    def describe_live_layers(self, caption: str) -> None:
        self._live_caption = caption
        self._update_caption()

    def _overlay(self, name: str, position: str, size: int) -> TextOverlay:
        overlay = TextOverlay(position=position, font_size=size, color="#ffb74d", box_color="#000000b0")
        self.viewer.canvas.overlays[f"countersynth_{name}"] = overlay
        return overlay

    def _on_inserted(self, event: Any) -> None:
        self._watch(event.value)

    def _watch(self, layer: Any) -> None:
        for name in (
            ("visible", "data", "scale", "rotate", "shear", "affine") if isinstance(layer, Image) else ["visible"]
        ):
            getattr(layer.events, name).connect(self._update)
        self._update()

    def _update(self) -> None:
        for overlay, letter in zip(self._letters, edge_letters(self.viewer).ljust(4), strict=True):
            overlay.text, overlay.visible = letter, letter != " "
        self._update_caption()

    def _update_caption(self) -> None:
        """The setting is named only while the live layers are on top, so it never captions another image."""
        shown = [layer for layer in self.viewer.layers if layer.visible]
        images = [layer for layer in shown if isinstance(layer, Image)]
        if not any(map(is_synthetic, shown)):
            caption = ""
        elif images and isinstance(images[-1].data, LiveArray):
            caption = self._live_caption
        elif images and is_synthetic(images[-1]):
            caption = SYNTHETIC_MARK
        else:
            caption = f"Some layers are {SYNTHETIC_MARK}"
        self._caption.text, self._caption.visible = caption, bool(caption)
