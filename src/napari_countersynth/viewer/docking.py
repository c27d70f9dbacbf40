"""Fit the plugin's widgets into a small window."""

from typing import TypeVar

import napari
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QScrollArea, QWidget

Widget = TypeVar("Widget", bound=QWidget)


def docked(viewer: napari.Viewer, kind: type[Widget], title: str) -> Widget:
    """The viewer's one widget of this kind, docked now if it was not yet. Two share their place, as tabs."""
    for widget in viewer.window.dock_widgets.values():
        if isinstance(widget, kind):
            return widget
    widget = kind(viewer)
    # The name that napari's Plugins menu gives it, so that the menu finds this one.
    viewer.window.add_dock_widget(widget, name=f"{title} (CounterSynth)", area="right", tabify=True)
    return widget


def unwrapped(viewer: napari.Viewer) -> napari.Viewer:
    """napari hands plugins a proxy that wraps whatever it returns, which breaks comparing layers by identity."""
    return getattr(viewer, "__wrapped__", viewer)


def scrolling(page: QWidget) -> QScrollArea:
    scroll = QScrollArea()
    scroll.setWidget(page)
    scroll.setWidgetResizable(True)
    scroll.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    scroll.setFrameShape(QScrollArea.Shape.NoFrame)
    scroll.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    return scroll
