"""The translation dock: a form over a `TranslationSession`."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch  # isort: skip  # On Windows, loading Qt before torch is reported to break torch's DLLs.

import napari
from magicgui import widgets
from napari.layers import Image
from qtpy.QtWidgets import QFileDialog, QProgressBar, QPushButton, QWidget

from napari_countersynth.counterfactual.result import Counterfactual
from napari_countersynth.devices import available_devices
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.scan import Scan
from napari_countersynth.models.storage import find_bundle
from napari_countersynth.models.translator import (
    LESION_WARNING,
    TranslationCard,
    Translator,
    contrast_name,
    load_translator,
)
from napari_countersynth.translation.catalogue import TranslatorSource, installed_translators, models_folder
from napari_countersynth.viewer.colour_scale import ColourScale
from napari_countersynth.viewer.controls import column, plain_label, row
from napari_countersynth.viewer.docking import docked, scrolling, unwrapped
from napari_countersynth.viewer.live_array import LiveArray
from napari_countersynth.viewer.message_line import MessageLine
from napari_countersynth.viewer.scan_layers import is_synthetic
from napari_countersynth.viewer.translation_session import TranslationSession

Offer = tuple[Path, str, str]
"""A bundle, and a source and a target that it translates between."""


def explore_translation(
    viewer: napari.Viewer,
    scan: Scan | Counterfactual | Image,
    source: str = "T1",
    target: str = "FLAIR",
    *,
    model: TranslatorSource = None,
    device: str | torch.device | None = None,
    check_contrast: bool = True,
) -> TranslationSession:
    """Dock the translation widget and start on `scan`. The session's `wait` blocks until the layer is whole."""
    widget = docked(viewer, TranslationWidget, "Translation")
    widget.session.start(scan, source, target, model=model, device=device, check_contrast=check_contrast)
    widget.describe(contrast_name(source), contrast_name(target), model)
    return widget.session


class TranslationWidget(QWidget):
    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__()
        self._viewer = viewer = unwrapped(napari_viewer)
        self.session = TranslationSession(viewer)
        self._cards: dict[Path, TranslationCard] = installed_translators()
        self.layer = widgets.ComboBox(label="Scan", choices=self._sources, tooltip="A scan, or the live counterfactual")
        self.direction = widgets.ComboBox(label="Make", choices=self._offers, tooltip="The contrasts, and the model")
        self.add_model = widgets.PushButton(
            text="Add a model…", tooltip="Choose a bundle's folder. Those in ~/.countersynth/models are listed already."
        )
        self.device = widgets.ComboBox(label="Device", choices=available_devices(), tooltip="Where to compute")
        self.check = widgets.CheckBox(
            value=True, text="Check the contrast", tooltip="Refuse a scan of another contrast"
        )
        self.start = widgets.PushButton(text="Translate", tooltip="Strip the skull, and add the result as a layer")
        self.uncertainty = widgets.CheckBox(text="Show uncertainty", tooltip="The error to be expected at each voxel")
        self.real = widgets.ComboBox(
            label="Real", choices=self._real_scans, tooltip="A real scan of the target contrast"
        )
        self.compare = widgets.PushButton(text="Compare", tooltip="Show synthetic minus real, and score the result")
        self.scales = {
            "uncertainty": ColourScale("expected error, in medians"),
            "error": ColourScale("synthetic − real"),
        }
        self.progress, self.cancel = QProgressBar(), QPushButton("Cancel")
        self.scores, self.message = plain_label(), MessageLine("")
        self._lay_out()

        self.start.changed.connect(self._start)
        self.add_model.changed.connect(self._ask_for_model)
        self.uncertainty.changed.connect(self._show_uncertainty)
        self.compare.changed.connect(self._compare)
        self.cancel.clicked.connect(self._cancel)
        self.session.changed.connect(self._follow_session)
        self.session.work.progressed.connect(self._show_progress)
        self.session.work.failed.connect(self.message.show_error)
        for event in (viewer.layers.events.inserted, viewer.layers.events.removed, viewer.layers.events.renamed):
            event.connect(self._on_layers_changed)
        self.session.counterfactuals.opened.connect(self._on_layers_changed)
        self._follow_session()

    def open_model(self, folder: Path) -> None:
        with self._afresh():
            bundle = find_bundle(folder)
            self._cards[bundle] = card = load_translator(bundle).card
            self.direction.reset_choices()
            self.direction.value = (bundle, *card.directions[0])

    def describe(self, source: str, target: str, model: TranslatorSource) -> None:
        """Make the form say what a script has asked for."""
        if self.session.original in self.layer.choices:
            self.layer.value = self.session.original
        bundle = None if model is None or isinstance(model, Translator) else find_bundle(model)
        if bundle:
            self.open_model(bundle)
        offers = (each for _, each in self._offers() if each[1:] == (source, target) and bundle in (None, each[0]))
        self.direction.value = next(offers, self.direction.value)

    def _lay_out(self) -> None:
        making = [self.layer, self.direction, self.add_model, self.device, self.check, self.start]
        self._form = widgets.Container(widgets=[*making, self.uncertainty, self.real, self.compare])
        self._form.margins = (0, 0, 0, 0)
        for box in (self.layer.native, self.direction.native, self.real.native):
            box.setSizeAdjustPolicy(box.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        page = QWidget()
        page.setLayout(column(self._form.native, *self.scales.values(), self.scores, None))
        notice = plain_label(f"{LESION_WARNING} For research only.")
        self.setLayout(column(scrolling(page), row(self.progress, self.cancel), self.message, notice))
        self.setContentsMargins(6, 6, 6, 6)
        self.setMinimumWidth(320)

    def _images(self) -> list[Image]:
        return [layer for layer in self._viewer.layers if isinstance(layer, Image) and not layer.rgb]

    def _sources(self, _: object = None) -> list[tuple[str, Image]]:
        live = self.session.counterfactuals.layers if self.session.counterfactuals.ready else {}
        images = (x for x in self._images() if x is live.get("counterfactual") or not isinstance(x.data, LiveArray))
        return [(layer.name, layer) for layer in images]

    def _real_scans(self, _: object = None) -> list[tuple[str, Image]]:
        return [(layer.name, layer) for layer in self._images() if not is_synthetic(layer)]

    def _offers(self, _: object = None) -> list[tuple[str, Offer]]:
        names = [card.name for card in self._cards.values()]
        return [
            (f"{source} to {target} ({card.name if names.count(card.name) == 1 else folder})", (folder, source, target))
            for folder, card in self._cards.items()
            for source, target in card.directions
        ]

    def _on_layers_changed(self, event: Any = None) -> None:
        self.layer.reset_choices()
        self.real.reset_choices()
        if event is not None and event.type == "inserted" and event.value in self.real.choices:
            # It may be the next scan to translate, or the real one to compare with.
            self.layer.value = self.real.value = event.value

    def _start(self) -> None:
        with self._afresh():
            if self.layer.value is None:
                raise InputError("Open a scan first.")
            model, source, target = self.direction.value
            options = {"model": model, "device": self.device.value, "check_contrast": self.check.value}
            self.session.start(self.layer.value, source, target, **options)

    def _show_uncertainty(self, visible: bool) -> None:
        with self._afresh():
            self.session.show_uncertainty(visible)

    def _compare(self) -> None:
        with self._afresh():
            self.session.compare(self.real.value)

    def _cancel(self) -> None:
        self.session.cancel()
        self.message.say("Cancelled.")

    def _afresh(self) -> AbstractContextManager[None]:
        self.message.say("")
        return self.message.refusals()

    def _ask_for_model(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self, "Choose a model's folder", str(models_folder())):
            self.open_model(Path(folder))

    def _show_progress(self, fraction: float, step: str) -> None:
        # Each new value repaints the window at once, which takes a core from the work.
        self.progress.setValue(10 * round(10 * fraction))
        self.progress.setFormat(step)

    def _follow_session(self) -> None:
        session, translation = self.session, self.session.translation
        for widget in (self.progress, self.cancel):
            widget.setVisible(session.work.busy)
        self.uncertainty.enabled = session.ready and translation is not None and translation.uncertainty is not None
        self.real.enabled = self.compare.enabled = session.ready
        shown = {key: layer for key, layer in session.layers.items() if layer.visible}
        with self.uncertainty.changed.blocked():
            self.uncertainty.value = "uncertainty" in shown
        for key, scale in self.scales.items():
            scale.setVisible(key in shown)
            if key in shown:
                scale.display(shown[key].colormap.colors, shown[key].contrast_limits)
        stripped = "The skull was stripped." if translation and translation.had_skull else ""
        self.scores.setText(f"In the brain: {session.agreement.scores}" if session.agreement else stripped)
