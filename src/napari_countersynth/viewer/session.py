"""What the widget and scripts both drive: one subject in one viewer, and the current setting."""

import logging
from collections.abc import Mapping
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import torch
from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtCore import QCoreApplication, QObject, QTimer, Signal

from napari_countersynth.counterfactual.result import Counterfactual
from napari_countersynth.counterfactual.subject import Subject
from napari_countersynth.devices import choose_device
from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike
from napari_countersynth.imaging.scan import SYNTHETIC_MARK, Scan
from napari_countersynth.models.bundle import Model, ModelSource, load_model
from napari_countersynth.models.conditions import Setting, Value, describe, own_setting, target_setting
from napari_countersynth.progress import Progress
from napari_countersynth.viewer import navigation
from napari_countersynth.viewer.background import Background
from napari_countersynth.viewer.canvas_labels import CanvasLabels
from napari_countersynth.viewer.live_layers import LiveLayers, Volumes
from napari_countersynth.viewer.scan_layers import layer_for_scan, scan_from_layer, show_only
from napari_countersynth.viewer.styles import STYLES

_VENTRICLES_TEMPLATE_MM = (-8.0, -12.0, 16.0, 1.0)
_SESSIONS: WeakValueDictionary[int, "Session"] = WeakValueDictionary()


class Session(QObject):
    """Made by `explore`. Use it from the main thread.

    Example:
        >>> session = explore(viewer, load_sample(), age=28, sex="M")  # doctest: +SKIP
        >>> session.age = 75  # doctest: +SKIP
        >>> session.wait()  # doctest: +SKIP
    """

    opened = Signal()
    """A subject began to be prepared, became ready, or was dropped."""
    setting_changed = Signal()
    layers_changed = Signal()
    exported = Signal(Path)

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self.viewer = viewer
        self.model: Model | None = None
        self.own: Setting = {}
        self.original: Layer | None = None
        self.preparation, self.exporting, self.rendering = Background(), Background(), Background()
        self._target: Setting = {}
        self._live: LiveLayers | None = None
        self._labels = CanvasLabels(viewer)
        # Settings that arrive before the next turn of the event loop share one refresh, so the latest wins.
        self._refresh_timer = QTimer(self)
        self._refresh_timer.setSingleShot(True)
        self._refresh_timer.timeout.connect(self._refresh)
        self.preparation.failed.connect(self._drop_subject)
        # napari holds a closure strongly, so the session lasts as long as its viewer, with or without the dock.
        viewer.layers.events.removed.connect(lambda _: self._on_layer_removed(), position="last")

    @classmethod
    def of(cls, viewer: ViewerModel) -> "Session":
        """The viewer's one session."""
        session = _SESSIONS.get(id(viewer))
        if session is None:
            session = _SESSIONS[id(viewer)] = cls(viewer)
        return session

    def open(
        self,
        scan: Scan | Image,
        age: float | None = None,
        sex: str | None = None,
        *,
        model: ModelSource = None,
        device: str | torch.device | None = None,
        **others: Value | None,
    ) -> None:
        """Switch to a scan or an image layer, and prepare it in the background."""
        loaded, chosen = load_model(model), choose_device(device)
        own = own_setting(loaded.card.conditions, {"age": age, "sex": sex, **others})
        if not isinstance(scan, Scan | Image):
            raise InputError(f"Give a Scan, from load(path), or an image layer, not a {type(scan).__name__}.")
        the_scan = scan if isinstance(scan, Scan) else scan_from_layer(scan)
        self._drop_subject()
        # Started first, so that it overlaps with napari making the layer.
        self.preparation.start(
            lambda progress: Subject(the_scan, model=loaded, device=chosen, progress=progress, **own), self._show
        )
        layer = layer_for_scan(self.viewer, the_scan, preferred=scan)
        show_only(self.viewer, layer)
        self.model, self.own, self._target, self.original = loaded, own, dict(own), layer
        self.opened.emit()

    @property
    def setting(self) -> Setting:
        return dict(self._target)

    def set(self, **values: Value) -> None:
        """Change any of the model's conditions at once."""
        if self.model is None:
            raise InputError("No subject is open.")
        target = target_setting(self.model.card.conditions, self._target, values)
        if target != self._target:
            self._target = target
            if self._live:
                self._live.result = self._live.result.subject.counterfactual(**target)
                self._refresh_timer.start(0)
            self.setting_changed.emit()

    def reset(self) -> None:
        self.set(**self.own)

    @property
    def age(self) -> float | None:
        return self._target.get("age")

    @age.setter
    def age(self, years: float) -> None:
        self.set(age=years)

    @property
    def sex(self) -> str | None:
        return self._target.get("sex")

    @sex.setter
    def sex(self, level: str) -> None:
        self.set(sex=level)

    @property
    def view(self) -> str | None:
        """One of "axial", "coronal", "sagittal" and "3D"."""
        return navigation.current_view(self.viewer)

    @view.setter
    def view(self, name: str) -> None:
        if name not in navigation.VIEWS:
            raise InputError(f"The view must be one of {', '.join(navigation.VIEWS)}, not {name}.")
        navigation.set_view(self.viewer, name)

    @property
    def ready(self) -> bool:
        return self._live is not None

    @property
    def counterfactual(self) -> Counterfactual:
        """The current setting's result. It does not change when the slider moves on."""
        return self._ready().result

    @property
    def subject(self) -> Subject:
        return self.counterfactual.subject

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The live layers that are in the viewer, by the keys that `show` takes."""
        return dict(self._ready().layers)

    def show(self, key: str, visible: bool = True) -> None:
        """Show or hide "counterfactual", "difference", "displacement", "volume_change", "grid" or "arrows"."""
        if key not in STYLES:
            raise InputError(f"The layer must be one of {', '.join(STYLES)}, not {key}.")
        self._ready().show(key, visible)

    def export(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Save the current setting in the background, after any export that is under way."""
        # A result of its own, so that the whole maps are freed once they are written.
        result = self.subject.counterfactual(**self._target)
        if self.exporting.busy:
            self.exporting.wait()

        def save(progress: Progress) -> None:
            try:
                result.save(folder, overwrite=overwrite, progress=progress)
            except (InputError, OSError) as error:
                # An export outlives its window, and then this is the only word of its failure.
                logging.getLogger(__name__).warning("Nothing was exported: %s", error)
                raise

        self.exporting.start(save, lambda _: self.exported.emit(Path(folder)))

    def wait(self) -> None:
        """Block until the visible layers hold the current setting and any export is written. It does not paint."""
        live = self._ready()
        if self.exporting.busy:
            self.exporting.wait()
        while self._refresh_timer.isActive() or self.rendering.busy:
            self.rendering.wait()
            if self._refresh_timer.isActive():
                self._refresh()
        # Only with napari's asynchronous slicing, whose results arrive as events.
        while not all(layer.loaded for layer in live.layers.values() if layer.visible):
            QCoreApplication.processEvents()

    def cancel(self) -> None:
        """Stop preparing or exporting. A cancelled export leaves nothing behind."""
        self.exporting.cancel()
        if self.preparation.busy:
            self._drop_subject()

    def close(self) -> None:
        """Drop the subject and its live layers. An export that is under way finishes."""
        self._drop_subject()

    def _ready(self) -> LiveLayers:
        self.preparation.wait()
        if self._live is None:
            raise InputError("No subject is open.")
        return self._live

    def _drop_subject(self) -> None:
        if self.preparation.busy:
            self.preparation.cancel()
        self.rendering.cancel()
        self._refresh_timer.stop()
        live, self._live = self._live, None
        self.model, self.own, self._target, self.original = None, {}, {}, None
        if live:
            live.close()
        self.opened.emit()

    def _show(self, subject: Subject) -> None:
        self._live = LiveLayers(self.viewer, subject.counterfactual(**self._target), self.layers_changed.emit)
        layer = self._live.layers["counterfactual"]
        voxel = np.linalg.solve(subject.view_axes.affine, subject.aligned.world_from_template @ _VENTRICLES_TEMPLATE_MM)
        self.viewer.dims.set_point(
            range(self.viewer.dims.ndim - 3, self.viewer.dims.ndim), layer.data_to_world(voxel[:3].round())
        )
        self.viewer.layers.selection.active = layer
        self.viewer.reset_view()
        self._caption(self._live.result)
        self.opened.emit()

    def _on_layer_removed(self) -> None:
        """With none of the subject's layers left, as when the viewer closes, the work stops and its memory is freed."""
        remaining = [self.original, *(self._live.layers.values() if self._live else ())]
        if self.model and not any(each in self.viewer.layers for each in remaining):
            self._drop_subject()

    def _refresh(self) -> None:
        self._refresh_timer.stop()
        if self._live and self.viewer.dims.ndisplay == 2:
            self._live.refresh()
            self._caption(self._live.result)
        elif self._live and not self.rendering.busy:
            self._render_volumes(self._live)

    def _render_volumes(self, live: LiveLayers) -> None:
        """Whole volumes take too long for the main thread. Settings that pass meanwhile are skipped."""
        result, names = live.result, live.shown_maps()

        def render(progress: Progress) -> Volumes:
            volumes = {}
            for index, name in enumerate(names):
                progress(index / len(names), "Updating the 3D view")
                volumes[name] = result.warp.render(name).cpu().numpy()
            return volumes

        def deliver(volumes: Volumes) -> None:
            live.refresh(volumes)
            self._caption(result)
            if live.result is not result:
                self._refresh_timer.start(0)

        self.rendering.start(render, deliver)

    def _caption(self, shown: Counterfactual) -> None:
        mark = SYNTHETIC_MARK + (", extrapolated" if shown.extrapolated else "")
        self._labels.describe_live_layers(f"{mark}\n{describe(shown.target)}\nfrom {describe(self.own)}")
