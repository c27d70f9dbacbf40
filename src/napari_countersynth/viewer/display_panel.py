"""Choose the view, the mouse's tool and the layers, and read their colour scales."""

from functools import partial

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QCheckBox, QDockWidget, QGridLayout, QMainWindow, QWidget

from napari_countersynth.viewer.colour_scale import ColourScale
from napari_countersynth.viewer.controls import Toggle, button, column, row
from napari_countersynth.viewer.mouse import TOOLS
from napari_countersynth.viewer.navigation import CONVENTIONS
from napari_countersynth.viewer.session import Session
from napari_countersynth.viewer.shortcuts import tooltip
from napari_countersynth.viewer.styles import STYLES, MapStyle
from napari_countersynth.viewer.workspace import FOUR_UP, LAYOUTS

_SLICER_MOUSE = "The wheel steps through slices, a right drag zooms, and a middle drag pans."
_HINTS = {
    "axial": "One axial plane",
    "coronal": "One coronal plane",
    "sagittal": "One sagittal plane",
    "3D": "The whole head in 3D",
    "pan": "napari's own mouse: a drag pans, and the wheel zooms",
    "crosshair": f"Click or drag to move the crosshair. {_SLICER_MOUSE}",
    "window": f"Drag right for a wider window, and up for a higher level. {_SLICER_MOUSE}",
    "radiological": "The person's left is on the right of the screen",
    "neurological": "The person's left is on the left of the screen",
}


class DisplayPanel(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, workspace = session, session.workspace
        hints = _HINTS | {FOUR_UP: tooltip("four_up")}
        self.views, self.tools = Toggle(LAYOUTS, hints=hints), Toggle(TOOLS, "Drag", hints)
        self.conventions = Toggle(CONVENTIONS, hints=hints)
        for toggle, name in ((self.views, "view"), (self.tools, "tool"), (self.conventions, "convention")):
            toggle.chosen.connect(partial(setattr, workspace, name))
        self.reset_window = button("Auto", "Back to the window and level that the scan opened with", self._reset_window)
        self.wide = button("Wide", tooltip("wide"), self._widen)
        self.wide.setCheckable(True)
        self._put_away: list[QDockWidget] = []
        self.boxes: dict[str, QCheckBox] = {}
        self.scales: dict[str, ColourScale] = {}
        layers = QGridLayout()
        layers.setVerticalSpacing(1)
        layers.setColumnStretch(1, 1)
        for place, (key, style) in enumerate(STYLES.items()):
            box = self.boxes[key] = QCheckBox(style.title.capitalize())
            box.setToolTip(style.hint)
            box.clicked.connect(partial(_show, session, key, box))
            layers.addWidget(box, place, 0)
            if isinstance(style, MapStyle) and style.unit:
                self.scales[key] = ColourScale(style.unit)
                layers.addWidget(self.scales[key], place, 1)
        rows = (self.views, row(self.tools, self.reset_window), row(self.conventions, self.wide), layers)
        self.setLayout(column(*rows, None))
        for signal in (session.opened, session.layers_changed, workspace.changed):
            signal.connect(self._follow)
        self._follow()

    def _follow(self) -> None:
        session, workspace = self._session, self._session.workspace
        layers = session.layers if session.ready else {}
        self.views.display(workspace.view)
        self.tools.display(workspace.tool)
        self.conventions.display(workspace.convention)
        self.reset_window.setEnabled(session.ready)
        for key, box in self.boxes.items():
            box.setEnabled(session.ready)
            box.setChecked(key in layers and layers[key].visible)
        for key, scale in self.scales.items():
            scale.setVisible(key in layers)
            if key in layers:
                scale.display(layers[key].colormap.map(np.linspace(0, 1, 41)), layers[key].contrast_limits)

    def _reset_window(self) -> None:
        self._session.workspace.reset_window()

    def _widen(self) -> None:
        """Give the panes the room of the docks on the left."""
        window = self.window()
        if self.wide.isChecked() and isinstance(window, QMainWindow):
            docks = (dock for dock in window.findChildren(QDockWidget) if not dock.isAncestorOf(self))
            left = Qt.DockWidgetArea.LeftDockWidgetArea
            self._put_away = [dock for dock in docks if dock.isVisible() and window.dockWidgetArea(dock) == left]
        for dock in self._put_away:
            dock.setVisible(not self.wide.isChecked())


def _show(session: Session, key: str, box: QCheckBox, *_: object) -> None:
    session.show(key, box.isChecked())
