"""Canvases besides napari's own, and the grid that holds them all."""

from collections.abc import Mapping, Sequence

from napari.components import ViewerModel
from napari.layers import Layer, Vectors
from napari.qt import QtViewer
from qtpy.QtCore import Qt
from qtpy.QtGui import QDragEnterEvent, QDropEvent
from qtpy.QtWidgets import QApplication, QGridLayout, QSizePolicy, QWidget

from napari_countersynth.viewer.canvas_labels import CanvasLabels
from napari_countersynth.viewer.captions import CAPTION_KEY
from napari_countersynth.viewer.covers import Crosshair
from napari_countersynth.viewer.fresh_slices import slice_when_shown
from napari_countersynth.viewer.mirrors import Glyphs, Mirror


def qt_viewer_of(viewer: ViewerModel) -> QtViewer | None:
    """The widget that shows `viewer`, if it has one."""
    shown = (each for window in QApplication.topLevelWidgets() for each in window.findChildren(QtViewer))
    return next((each for each in shown if each.viewer is viewer), None)


def add_scale_bar(viewer: ViewerModel) -> None:
    bar = viewer.canvas.overlays.scale_bar
    bar.colored, bar.color, bar.box_color, bar.visible = True, "white", "#000000b0", True


class Pane:
    """A viewer of its own. It never takes the keyboard, so every key goes to the main viewer."""

    def __init__(self) -> None:
        self.viewer = ViewerModel()
        self.widget = QtViewer(self.viewer)
        self.widget.setAcceptDrops(False)
        self.widget.canvas.native.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.viewer.canvas.background_color_override = "black"
        slice_when_shown(self.viewer)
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
