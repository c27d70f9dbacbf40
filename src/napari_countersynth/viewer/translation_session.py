"""What the translation widget and scripts both drive: translations that fill in as layers."""

import time
from dataclasses import replace
from typing import Any

import torch
from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtCore import QObject, Signal

from napari_countersynth.counterfactual.result import Counterfactual
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.scan import SYNTHETIC_MARK, Scan
from napari_countersynth.progress import Progress
from napari_countersynth.translation.catalogue import TranslatorSource
from napari_countersynth.translation.comparison import Agreement
from napari_countersynth.translation.result import Plane, Translation
from napari_countersynth.viewer.background import Background
from napari_countersynth.viewer.navigation import sliced_axes
from napari_countersynth.viewer.scan_layers import Placement, layer_for_scan, scan_from_layer
from napari_countersynth.viewer.session import Session
from napari_countersynth.viewer.styles import ERROR_STYLE, UNCERTAINTY_STYLE, translation_window

_REFRESH_SECONDS = 0.4


class TranslationSession(QObject):
    """Made by `explore_translation`. Use it from the main thread. Earlier translations stay as ordinary layers."""

    changed = Signal()

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self.viewer = viewer
        self.counterfactuals = Session.of(viewer)  # it also marks the canvas whenever a synthetic layer shows
        self.work = Background()
        self.original: Layer | None = None
        self._whose = ""
        self.translation: Translation | None = None
        self.agreement: Agreement | None = None
        self.layers: dict[str, Image] = {}
        """The latest translation's "image", and its "uncertainty" and "error" once they are shown."""
        self._refreshed_at: float | None = None
        """None unless the image is filling in."""
        self.work.progressed.connect(self._show_more)
        self.work.failed.connect(self.cancel)
        viewer.layers.events.removed.connect(self._on_removed)
        self.counterfactuals.leaving.connect(self._on_leaving)

    def start(
        self,
        scan: Scan | Counterfactual | Image,
        source: str = "T1",
        target: str = "FLAIR",
        *,
        model: TranslatorSource = None,
        device: str | torch.device | None = None,
        check_contrast: bool = True,
    ) -> None:
        """Translate in the background. The live counterfactual layer is taken at its current setting."""
        given = self._input(scan)
        self.cancel()
        self.translation, self.agreement, self.layers = None, None, {}

        def prepare(progress: Progress) -> Translation:
            progress(0.0, "Finding the brain")
            return Translation(given, source, target, model=model, device=device, check_contrast=check_contrast)

        self.work.start(prepare, self._fill_in)
        self.original = (
            layer_for_scan(self.viewer, scan) if isinstance(scan, Scan) else scan if isinstance(scan, Image) else None
        )
        whose = self.counterfactuals.original if isinstance(given, Counterfactual) and self.original else self.original
        self._whose = f"{whose.name}: " if whose else ""
        self.changed.emit()

    @property
    def ready(self) -> bool:
        return self.translation is not None and "image" in self.layers and self._refreshed_at is None

    def wait(self) -> Translation:
        """Block until the layers are whole. Raises `InputError` if the scan was refused."""
        self.work.wait()
        if self.translation is None:
            raise InputError("Nothing has been translated.")
        return self.translation

    def cancel(self) -> None:
        """Half a volume could be taken for a whole one, so an unfinished layer is removed."""
        if self.work.busy:
            self.work.cancel()
        if self._refreshed_at is not None:
            self._refreshed_at = self.translation = None
            self._remove("image")
        self.changed.emit()

    def show_uncertainty(self, visible: bool = True) -> None:
        translation = self._finished()
        if translation.uncertainty is None:
            raise InputError(f"'{translation.model.card.name}' has no uncertainty map.")
        if "uncertainty" in self.layers:
            self.layers["uncertainty"].visible = visible
        elif visible:
            self._add("uncertainty", translation.uncertainty, UNCERTAINTY_STYLE)

    def compare(self, real: Scan | Image) -> None:
        """Add the error map against a real scan, and set `agreement`, in the background."""
        translation, truth = self._finished(), scan_from_layer(real) if isinstance(real, Image) else real

        def measure(progress: Progress) -> Agreement:
            progress(0.5, "Comparing")
            return translation.compare(truth)

        self._remove("error")
        self.agreement = None
        self.work.start(measure, self._show_agreement)
        self.changed.emit()

    def _finished(self) -> Translation:
        return self.translation if self.translation and self.ready else self.wait()

    def _input(self, scan: Scan | Counterfactual | Image) -> Scan | Counterfactual:
        if not isinstance(scan, Image):
            return scan
        session = self.counterfactuals
        if session.ready and scan is session.layers.get("counterfactual"):
            return session.counterfactual
        return scan_from_layer(scan)

    def _fill_in(self, translation: Translation) -> None:
        self.translation, self._refreshed_at = translation, 0.0
        placement = Placement.of(translation.image)
        first = self._plane_on_screen(placement)
        self.work.start(lambda progress: translation.run(progress, first), self._finish)
        window = translation_window(translation.target)
        self._add("image", translation.image, {"contrast_limits": window, "rendering": "attenuated_mip"})
        self.layers["image"].name = f"unfinished {self.layers['image'].name}"

    def _plane_on_screen(self, placement: Placement) -> Plane | None:
        across, geometry = sliced_axes(self.viewer), placement.layer_arguments()
        if self.viewer.dims.ndim < 3 or len(across) != 1:
            return None
        axis = across[0]
        index = round((self.viewer.dims.point[axis - 3] - geometry["translate"][axis]) / geometry["scale"][axis])
        # The view axes are the RAS axes in reverse order, each flipped.
        return 2 - axis, placement.axes.shape[axis] - 1 - index

    def _show_more(self, fraction: float, step: str) -> None:
        if self._refreshed_at is not None and step and time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
            self._refreshed_at = time.monotonic()
            # Uploading a volume again and again would take longer than making it.
            if self.viewer.dims.ndisplay == 2:
                self.layers["image"].refresh(thumbnail=False, highlight=False, extent=False)

    def _finish(self, translation: Translation) -> None:
        self._refreshed_at, layer = None, self.layers["image"]
        layer.metadata = layer.metadata | Placement.of(translation.image).layer_arguments()["metadata"]
        layer.name = layer.name.removeprefix("unfinished ")
        layer.refresh()
        self.changed.emit()

    def _show_agreement(self, agreement: Agreement) -> None:
        self.agreement = agreement
        self._add("error", agreement.error, ERROR_STYLE)

    def _add(self, key: str, scan: Scan, style: dict[str, Any]) -> None:
        """The layer's data is a view of the scan's, so it fills in as the scan does."""
        placement = Placement.of(scan) if self._refreshed_at is None else replace(Placement.of(scan), thumbnail=None)
        title = f"{self._whose}{scan.description}" if key == "image" else key
        self.layers[key] = layer = Image(
            placement.axes.apply(scan.data),
            name=f"{title} ({SYNTHETIC_MARK})",
            interpolation2d="linear",
            rgb=False,
            **placement.layer_arguments(),
            **style,
        )
        layer.events.visible.connect(self._announce)
        self.viewer.add_layer(layer)
        self.changed.emit()

    def _remove(self, key: str) -> None:
        if (layer := self.layers.pop(key, None)) is not None and layer in self.viewer.layers:
            self.viewer.layers.remove(layer)

    def _on_removed(self, event: Any) -> None:
        if event.value is self.layers.get("image"):
            self.cancel()
            self.translation = self.agreement = None
        self.layers = {key: layer for key, layer in self.layers.items() if layer is not event.value}
        self.changed.emit()

    def _on_leaving(self) -> None:
        """One person's translation must not land on top of the next person."""
        if self.work.busy:
            self.cancel()

    def _announce(self) -> None:
        self.changed.emit()
