"""The window that the command line opens."""

from collections.abc import Iterator
from contextlib import contextmanager

import napari
from qtpy.QtWidgets import QApplication

_WIDTH, _HEIGHT = 1366, 768
_TITLE_BAR = 30


@contextmanager
def running_viewer() -> Iterator[napari.Viewer]:
    """A viewer to set up, which then runs until it is closed."""
    viewer = napari.Viewer(title="CounterSynth")
    # napari's default size leaves little canvas between two docks.
    *_, width, height = viewer.window.geometry()
    width, height = max(width, _WIDTH), max(height, _HEIGHT)
    if screen := QApplication.primaryScreen():
        room = screen.availableGeometry()
        width, height = min(width, room.width()), min(height, room.height() - _TITLE_BAR)
    viewer.window.resize(width, height)
    yield viewer
    napari.run()
