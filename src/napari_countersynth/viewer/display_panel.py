"""Choose the view and the layers, and read their colour scales."""

from functools import partial

import numpy as np
from qtpy.QtWidgets import QCheckBox, QGridLayout, QGroupBox

from napari_countersynth.viewer.controls import ColourScale, Toggle
from napari_countersynth.viewer.navigation import VIEWS
from napari_countersynth.viewer.session import Session
from napari_countersynth.viewer.styles import STYLES, MapStyle


class DisplayPanel(QGroupBox):
    def __init__(self, session: Session) -> None:
        super().__init__("Show")
        self._session = session
        self.views = Toggle(VIEWS)
        self.views.chosen.connect(partial(setattr, session, "view"))
        self.boxes: dict[str, QCheckBox] = {}
        self.scales: dict[str, ColourScale] = {}
        layout = QGridLayout(self)
        layout.setVerticalSpacing(3)
        layout.setColumnStretch(1, 1)
        layout.addWidget(self.views, 0, 0, 1, 2)
        for row, (key, style) in enumerate(STYLES.items(), start=1):
            box = self.boxes[key] = QCheckBox(style.title.capitalize())
            box.setToolTip(style.hint)
            box.clicked.connect(partial(_show, session, key, box))
            layout.addWidget(box, row, 0)
            if isinstance(style, MapStyle) and style.unit:
                self.scales[key] = ColourScale(style.unit)
                layout.addWidget(self.scales[key], row, 1)
        session.opened.connect(self._follow)
        session.layers_changed.connect(self._follow)
        session.viewer.dims.events.order.connect(self._follow)
        session.viewer.dims.events.ndisplay.connect(self._follow)
        self._follow()

    def _follow(self) -> None:
        layers = self._session.layers if self._session.ready else {}
        self.views.display(self._session.view)
        for key, box in self.boxes.items():
            box.setEnabled(self._session.ready)
            box.setChecked(key in layers and layers[key].visible)
        for key, scale in self.scales.items():
            scale.setVisible(key in layers)
            if key in layers:
                scale.display(layers[key].colormap.map(np.linspace(0, 1, 41)), layers[key].contrast_limits)


def _show(session: Session, key: str, box: QCheckBox, *_: object) -> None:
    session.show(key, box.isChecked())
