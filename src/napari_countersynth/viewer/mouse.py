"""What the mouse does on a plane."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from napari.components import ViewerModel

if TYPE_CHECKING:
    from napari_countersynth.viewer.workspace import Workspace

TOOLS = ("pan", "crosshair", "window")
_LEFT, _MIDDLE = 1, 3
_FULL_DRAG_PIXELS = 400


class Mouse:
    """With the "pan" tool the mouse is napari's own. With the others, it is as in 3D Slicer."""

    def __init__(self, workspace: "Workspace") -> None:
        self._workspace, self._wheel = workspace, 0.0

    def attach(self, viewer: ViewerModel) -> None:
        viewer.mouse_move_callbacks.append(self._on_move)
        viewer.mouse_drag_callbacks.append(self._on_drag)
        viewer.mouse_wheel_callbacks.append(self._on_wheel)

    def _is_free(self, viewer: ViewerModel) -> bool:
        """A brush or any other of a layer's own tools comes first."""
        active = viewer.layers.selection.active
        return self._workspace.ready and viewer.dims.ndisplay == 2 and (active is None or active.mode == "pan_zoom")

    def _on_move(self, viewer: ViewerModel, event: Any) -> None:
        if self._workspace.ready and viewer.dims.ndisplay == 2:
            self._workspace.hover(viewer, event.position)
            if "Shift" in event.modifiers and not event.is_dragging and self._is_free(viewer):
                self._workspace.point_at(event.position)

    def _on_drag(self, viewer: ViewerModel, event: Any) -> Iterator[None]:
        workspace, button = self._workspace, event.button
        workspace.take_keyboard()
        is_tool = button == _LEFT and workspace.tool != "pan" and not event.modifiers
        if not self._is_free(viewer) or not (is_tool or button == _MIDDLE):
            return
        event.handled = True
        last = np.array(event.pos, dtype=float)
        while event.type != "mouse_release":
            moved, last = event.pos - last, np.array(event.pos, dtype=float)
            if button == _MIDDLE:
                _pan(viewer, moved)
            elif workspace.tool == "crosshair":
                workspace.point_at(event.position)
            elif moved.any():
                workspace.drag_window(*moved / _FULL_DRAG_PIXELS)
            yield

    def _on_wheel(self, viewer: ViewerModel, event: Any) -> None:
        if self._workspace.tool != "pan" and not event.modifiers and self._is_free(viewer):
            event.handled = True
            # A touchpad sends fractions of a notch.
            self._wheel += event.delta[1]
            steps, self._wheel = int(self._wheel), self._wheel - int(self._wheel)
            self._workspace.step_slice(viewer, -steps)


def _pan(viewer: ViewerModel, pixels: np.ndarray) -> None:
    start, end = (viewer.canvas_to_world(tuple(place))[list(viewer.dims.displayed)] for place in ((0, 0), pixels[::-1]))
    viewer.scene.camera.center = tuple(np.array(viewer.scene.camera.center[-2:]) - (end - start))
