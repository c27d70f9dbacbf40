"""Canvases besides napari's own, and the grid that holds them all."""

from collections.abc import Mapping, Sequence

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer, Vectors
from napari.qt import QtViewer
from qtpy.QtCore import QEvent, QLineF, QObject, Qt
from qtpy.QtGui import QColor, QDragEnterEvent, QDropEvent, QPainter, QPaintEvent
from qtpy.QtWidgets import QApplication, QGridLayout, QLabel, QSizePolicy, QWidget

from napari_countersynth.viewer import navigation
from napari_countersynth.viewer.canvas_labels import CanvasLabels
from napari_countersynth.viewer.mirrors import Glyphs, Mirror
from napari_countersynth.viewer.scan_layers import CAPTION_KEY

# A line is where another plane cuts this one, in 3D Slicer's colour for that plane.
_PLANE_COLOURS = ("#f34a33", "#6eb04b", "#edd54c")
_CROSSHAIR_GAP = 12


def qt_viewer_of(viewer: ViewerModel) -> QtViewer | None:
    """The widget that shows `viewer`, if it has one."""
    shown = (each for window in QApplication.topLevelWidgets() for each in window.findChildren(QtViewer))
    return next((each for each in shown if each.viewer is viewer), None)


def add_scale_bar(viewer: ViewerModel) -> None:
    bar = viewer.canvas.overlays.scale_bar
    bar.colored, bar.color, bar.box_color, bar.visible = True, "white", "#000000b0", True


class _Cover(QLabel):
    """Lies over all of its parent."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.resize(parent.size())
        parent.installEventFilter(self)

    def eventFilter(self, watched: QObject | None, event: QEvent | None) -> bool:
        if event and event.type() == QEvent.Type.Resize and isinstance(watched, QWidget):
            self.resize(watched.size())
        return False


class Curtain(_Cover):
    """Hides every pane, so that the last person is never seen under the next one's name."""

    def __init__(self, main: QtViewer) -> None:
        super().__init__(main.window().centralWidget())
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.setStyleSheet("background: black; color: white")

    def draw(self, text: str) -> None:
        """With no text, it opens."""
        self.setText(text)
        self.setVisible(bool(text))
        self.raise_()


class Crosshair(_Cover):
    """Drawn by Qt over a canvas. napari's own crosshair follows the mouse, and a layer would be slow."""

    def __init__(self, qt_viewer: QtViewer, main: ViewerModel) -> None:
        super().__init__(qt_viewer.canvas.native)
        self.canvas, self._viewer, self._main = qt_viewer.canvas.native, qt_viewer.viewer, main
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setStyleSheet("background: transparent")

    def pixel(self) -> np.ndarray:
        """The row and column at which the main viewer's point lies on this canvas."""
        viewer, axes = self._viewer, list(self._viewer.dims.displayed)
        corner, next_pixel = (viewer.canvas_to_world((step, step))[axes] for step in (0, 1))
        point = np.array(self._main.dims.point)[np.array(axes) - viewer.dims.ndim]
        return (point - corner) / (next_pixel - corner)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        viewer = self._viewer
        in_plane = navigation.current_view(viewer) in navigation.PLANES and self._main.dims.ndim >= 3
        if not in_plane or viewer.canvas.grid.enabled:
            return
        (y, x), painter = self.pixel().round(), QPainter(self)
        down, across = (_PLANE_COLOURS[axis - viewer.dims.ndim] for axis in viewer.dims.displayed)
        painter.setOpacity(0.7)
        painter.setPen(QColor(down))
        painter.drawLines([QLineF(0, y, x - _CROSSHAIR_GAP, y), QLineF(x + _CROSSHAIR_GAP, y, self.width(), y)])
        painter.setPen(QColor(across))
        painter.drawLines([QLineF(x, 0, x, y - _CROSSHAIR_GAP), QLineF(x, y + _CROSSHAIR_GAP, x, self.height())])


class Pane:
    """A viewer of its own. It never takes the keyboard, so every key goes to the main viewer."""

    def __init__(self) -> None:
        self.viewer = ViewerModel()
        self.widget = QtViewer(self.viewer)
        self.widget.setAcceptDrops(False)
        self.widget.canvas.native.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.viewer.canvas.background_color_override = "black"
        self.labels = CanvasLabels(self.viewer)
        self.labels.set_compact(True)


class PlanePane(Pane):
    """One plane of some of the main viewer's layers."""

    def __init__(self, main: ViewerModel) -> None:
        super().__init__()
        self.crosshair = Crosshair(self.widget, main)
        self.caption = ""
        """In place of the bottom layer's own."""
        self._mirrors: list[Mirror] = []
        add_scale_bar(self.viewer)

    def mirror(self, sources: Sequence[Layer], glyphs: Mapping[Layer, Glyphs]) -> None:
        """Show `sources`, and nothing else."""
        spare = [mirror for mirror in self._mirrors if mirror.source not in sources]
        kept = {mirror.source: mirror for mirror in self._mirrors if mirror not in spare}
        layers = self.viewer.layers
        self._mirrors = [kept.get(source) or self._mirror_of(source, glyphs.get(source), spare) for source in sources]
        if spare:
            with layers.batched_update():
                for mirror in spare:
                    mirror.release()
                    layers.remove(mirror.layer)
        order = [layers.index(mirror.layer) for mirror in self._mirrors]
        if order != sorted(order):
            layers.move_multiple(order, 0)

    def reveal(self) -> None:
        """Show the mirrors, once the pane is at its plane, so that no other plane is computed on the way."""
        for mirror in self._mirrors:
            if not mirror.layer.visible:
                mirror.layer.visible = True
        self.refresh(only=Vectors)

    def refresh(self, only: type[Layer] = Layer) -> None:
        for mirror in self._mirrors:
            if isinstance(mirror.source, only):
                mirror.refresh()
        if self.caption and self._mirrors:
            self._mirrors[0].layer.metadata[CAPTION_KEY] = self.caption
        self.labels.update_caption()

    def _mirror_of(self, source: Layer, glyphs: Glyphs | None, spare: list[Mirror]) -> Mirror:
        alike = [mirror for mirror in spare if type(mirror.source) is type(source) and not glyphs]
        if not alike:
            return Mirror(self.viewer, source, glyphs)
        spare.remove(alike[0])
        alike[0].follow(source)
        return alike[0]


class PaneGrid(QWidget):
    """Takes the main canvas's place in the window, and holds it as one of its cells."""

    def __init__(self, main: QtViewer) -> None:
        holder = main.parentWidget()
        super().__init__(holder)
        holder.layout().replaceWidget(main, self)
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setSpacing(3)
        self._cells: list[QWidget] = []
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)
        self.arrange([[main]])
        self._main = main
        self.setAcceptDrops(True)

    def dragEnterEvent(self, event: QDragEnterEvent | None) -> None:
        """A file that is dropped on any pane opens in the main viewer."""
        self._main.dragEnterEvent(event)

    def dropEvent(self, event: QDropEvent | None) -> None:
        self._main.dropEvent(event)

    def arrange(self, rows: Sequence[Sequence[QWidget]]) -> None:
        """Equal cells. Any widget that was here and is not in `rows` is hidden."""
        cells = [widget for row in rows for widget in row]
        if cells == self._cells:
            return
        for widget in self._cells:
            self._grid.removeWidget(widget)
            widget.setVisible(widget in cells)
        self._cells = cells
        for index in range(max(self._grid.rowCount(), self._grid.columnCount(), len(cells))):
            self._grid.setRowStretch(index, int(index < len(rows)))
            self._grid.setColumnStretch(index, int(index < len(rows[0])))
        for down, row in enumerate(rows):
            for across, widget in enumerate(row):
                widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
                self._grid.addWidget(widget, down, across)
                widget.show()
        self.show()
        self.lower()  # beneath any curtain
