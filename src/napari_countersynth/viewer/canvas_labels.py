"""Text on a canvas: which way is which, and what is synthetic."""

from typing import Any

from napari.components import ViewerModel
from napari.components.overlays import TextOverlay
from napari.layers import Image

from napari_countersynth.imaging.scan import SYNTHETIC_MARK
from napari_countersynth.viewer.captions import caption_of
from napari_countersynth.viewer.navigation import edge_letters, seen_layers
from napari_countersynth.viewer.scan_layers import is_synthetic

_EDGES = ("top_center", "bottom_center", "middle_left", "middle_right")
_IMAGE_EVENTS = ("visible", "opacity", "blending", "colormap", "data", "scale", "rotate", "shear", "affine")
_COLOUR = "#ffb74d"


class CanvasLabels:
    """Orientation letters at the edges, and a caption whenever a synthetic layer is visible."""

    def __init__(self, viewer: ViewerModel) -> None:
        self.viewer = viewer
        self._letters = [self._overlay(edge, edge) for edge in _EDGES]
        self._caption = self._overlay("caption", "top_left")
        self.set_compact(False)
        camera, dims, layers = viewer.scene.camera.events, viewer.dims.events, viewer.layers.events
        for event in (camera.orientation, camera.angles, dims.order, dims.ndisplay, layers.removed, layers.reordered):
            event.connect(self._update)
        layers.renamed.connect(self.update_caption)
        layers.inserted.connect(self._on_inserted)
        for layer in viewer.layers:
            self._watch(layer)

    def set_compact(self, compact: bool) -> None:
        """Smaller type, for a canvas that shares the window with others."""
        self._caption.font_size = self.viewer.canvas.overlays.scale_bar.font_size = 7 if compact else 10
        for overlay in self._letters:
            overlay.font_size = 9 if compact else 14
        self.viewer.canvas.overlay_tiling.padding = (3, 3) if compact else (10, 10)

    def update_caption(self) -> None:
        """A setting is named only while its layers can be seen, so it never captions another image."""
        text = ""
        for caption in map(caption_of, seen_layers(self.viewer)):
            text = text if caption in text else f"{text}\n{caption}".strip()
        if not text and any(layer.visible and is_synthetic(layer) for layer in self.viewer.layers):
            text = f"Some layers are {SYNTHETIC_MARK}"
        self._caption.text, self._caption.visible = text, bool(text)

    def _overlay(self, name: str, position: str) -> TextOverlay:
        overlay = TextOverlay(position=position, color=_COLOUR, box_color="#000000b0")
        self.viewer.canvas.overlays[f"countersynth_{name}"] = overlay
        return overlay

    def _on_inserted(self, event: Any) -> None:
        self._watch(event.value)

    def _watch(self, layer: Any) -> None:
        for name in _IMAGE_EVENTS if isinstance(layer, Image) else ["visible"]:
            getattr(layer.events, name).connect(self._update)
        self._update()

    def _update(self) -> None:
        for overlay, letter in zip(self._letters, edge_letters(self.viewer).ljust(4), strict=True):
            overlay.text, overlay.visible = letter, letter != " "
        self.update_caption()
