"""The dock: a thin layer of panels over a `Session`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch  # isort: skip  # On Windows, loading Qt before torch is reported to break torch's DLLs.

import napari
from napari.layers import Image
from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QFileDialog,
    QHBoxLayout,
    QMessageBox,
    QProgressBar,
    QPushButton,
    QScrollArea,
    QVBoxLayout,
    QWidget,
)

from napari_countersynth.counterfactual.export import FILES
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.reading import load
from napari_countersynth.imaging.scan import Scan
from napari_countersynth.models.bundle import Model, ModelSource, load_model
from napari_countersynth.models.conditions import Setting, Value
from napari_countersynth.progress import Progress
from napari_countersynth.viewer.background import Background
from napari_countersynth.viewer.controls import plain_label
from napari_countersynth.viewer.display_panel import DisplayPanel
from napari_countersynth.viewer.scan_layers import layer_for_scan, show_only, source_file
from napari_countersynth.viewer.session import Session
from napari_countersynth.viewer.setting_panel import SettingPanel
from napari_countersynth.viewer.subject_panel import SubjectPanel

_NOTICE = "For research only. Not a medical device."


def explore(
    viewer: napari.Viewer,
    scan: Scan | Image,
    age: float | None = None,
    sex: str | None = None,
    *,
    model: ModelSource = None,
    device: str | torch.device | None = None,
    **others: Value | None,
) -> Session:
    """Dock the widget and open `scan`, a person of this `age` and `sex`. The session's `wait` blocks until it shows."""
    widget = dock(viewer)
    widget.session.open(scan, age, sex, model=model, device=device, **others)
    widget.subject_panel.use_device(device)
    return widget.session


def dock(viewer: napari.Viewer) -> "CounterfactualWidget":
    """The viewer's one widget, docked now if it was not yet."""
    for widget in viewer.window.dock_widgets.values():
        if isinstance(widget, CounterfactualWidget):
            return widget
    widget = CounterfactualWidget(viewer)
    # The name that napari's Plugins menu gives it, so that the menu finds this one.
    viewer.window.add_dock_widget(widget, name="Counterfactuals (CounterSynth)", area="right")
    return widget


class CounterfactualWidget(QWidget):
    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        # napari hands plugins a proxy that wraps whatever it returns, which breaks comparing layers by identity.
        viewer = getattr(napari_viewer, "__wrapped__", napari_viewer)
        self.session = Session.of(viewer)
        self.overwrite = False
        """Whether Export replaces earlier results without asking."""
        self.subject_panel = SubjectPanel(viewer)
        self.setting_panel = SettingPanel(self.session)
        self.display_panel = DisplayPanel(self.session)
        self.export = QPushButton("Export…")
        self.export.setToolTip("Save the counterfactual, its maps and their provenance in a folder")
        self.progress, self.cancel, self.message = QProgressBar(), QPushButton("Cancel"), plain_label(_NOTICE)
        self._reading = Background()
        self._lay_out()

        self.subject_panel.file_chosen.connect(self.open_file)
        self.subject_panel.model_chosen.connect(self.open_model)
        self.subject_panel.start_requested.connect(self.start)
        self.subject_panel.layer_chosen.connect(self._follow_form)
        self.subject_panel.edited.connect(self._note_edit)
        self.export.clicked.connect(self._ask_to_export)
        self.cancel.clicked.connect(self._cancel)
        self.session.opened.connect(self._follow_subject)
        self.session.exported.connect(self._on_exported)
        self._jobs = (self._reading, self.session.preparation, self.session.exporting, self.session.rendering)
        for job in self._jobs:
            job.progressed.connect(self._show_progress)
            job.ended.connect(self._follow_jobs)
            job.failed.connect(self._show_error)
        self._follow_subject()

    def offer(self, scan: Scan, own: Setting, model: Model, device: str | torch.device | None = None) -> None:
        """Show a scan, and start on it if `own` has all that the model needs."""
        panel = self.subject_panel
        panel.use_model(model)
        panel.use_device(device)
        self.session.close()
        panel.layer.value = layer = layer_for_scan(self.session.viewer, scan)
        show_only(self.session.viewer, layer)
        panel.fill(panel.own_values() | own)
        if panel.own_values().keys() == panel.values.keys():
            self.start()
        else:
            self.message.setText(f"Enter the person's own {' and '.join(panel.values)}, then press Start.")

    def open_file(self, path: Path) -> None:
        def read(progress: Progress) -> Scan:
            progress(0.3, "Reading")
            return load(path)

        self._reading.start(read, lambda scan: self.offer(scan, {}, self.subject_panel.model))

    def open_model(self, folder: Path) -> None:
        with self._showing_refusals():
            self.subject_panel.use_model(load_model(folder))
            self.message.setText("Press Start to use this model.")

    def start(self) -> None:
        panel = self.subject_panel
        with self._showing_refusals():
            source = panel.source()
            self.session.open(source, model=panel.model, device=panel.device.value, **panel.own_values())
            if isinstance(source, Image) and (path := source_file(source)):
                self.message.setText(f"Read again from {path.name}, for its orientation.")

    def _lay_out(self) -> None:
        panels = QWidget()
        column = QVBoxLayout(panels)
        column.setContentsMargins(0, 0, 0, 0)
        for panel in (self.display_panel, self.subject_panel):
            column.addWidget(panel)
        column.addStretch()
        scroll = QScrollArea()
        scroll.setWidget(panels)
        scroll.setWidgetResizable(True)
        scroll.setFrameShape(QScrollArea.Shape.NoFrame)
        scroll.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        actions = QHBoxLayout()
        for widget in (self.export, self.progress, self.cancel):
            actions.addWidget(widget)
        layout = QVBoxLayout(self)
        layout.addWidget(self.setting_panel)
        layout.addWidget(scroll, 1)
        layout.addLayout(actions)
        layout.addWidget(self.message)
        self.setMinimumWidth(350)

    @contextmanager
    def _showing_refusals(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self._show_error(error)

    def _follow_subject(self) -> None:
        session, panel = self.session, self.subject_panel
        # Until there is a subject, the form to fill in comes first.
        self.display_panel.setVisible(session.model is not None)
        if session.model and session.original in panel.layer.choices:
            panel.layer.value = session.original
            panel.use_model(session.model)
            panel.fill(session.own)
            self.message.setText(_NOTICE)
        self._follow_jobs()

    def _follow_form(self) -> None:
        if self.session.model and self.subject_panel.layer.value is self.session.original:
            self.subject_panel.fill(self.session.own)
            self.message.setText(_NOTICE)
        else:
            self._note_edit()

    def _note_edit(self) -> None:
        if self.session.model:
            self.message.setText("Press Start to apply this. Until then, nothing above changes.")

    def _follow_jobs(self) -> None:
        self.progress.setVisible(any(job.busy for job in self._jobs))
        self.cancel.setVisible(any(job.busy for job in self._jobs if job is not self.session.rendering))
        self.export.setEnabled(self.session.ready and not self.session.exporting.busy)

    def _show_progress(self, fraction: float, step: str) -> None:
        self.progress.setValue(round(100 * fraction))
        self.progress.setFormat(step)
        self._follow_jobs()

    def _show_error(self, error: Exception) -> None:
        expected = isinstance(error, InputError | OSError)
        self.message.setText(str(error) if expected else f"Something went wrong: {error!r}")

    def _cancel(self) -> None:
        self._reading.cancel()
        self.session.cancel()
        self.message.setText("Cancelled.")

    def _ask_to_export(self) -> None:
        folder = QFileDialog.getExistingDirectory(self, "Export into")
        if not folder:
            return
        taken = any(Path(folder, name).exists() for name in FILES)
        question = "That folder holds an earlier export. Replace it?"
        if (
            not taken
            or self.overwrite
            or QMessageBox.question(self, "Export", question) == QMessageBox.StandardButton.Yes
        ):
            self.session.export(folder, overwrite=taken)

    def _on_exported(self, folder: Path) -> None:
        self.message.setText(f"Saved in {folder}")
