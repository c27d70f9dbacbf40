"""A counterfactual's maps, on the scan's own grid."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, get_args

import numpy as np

from napari_countersynth.counterfactual.export import export
from napari_countersynth.counterfactual.warp import MapName, Warp
from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike
from napari_countersynth.models.conditions import Setting, describe, extrapolated
from napari_countersynth.progress import Progress, silent

if TYPE_CHECKING:
    from napari_countersynth.counterfactual.subject import Subject


class Counterfactual:
    """A subject at the `target` setting. Each map is a float32 array, computed when it is first read."""

    def __init__(self, subject: "Subject", target: Setting, warp: Warp) -> None:
        self.subject, self.target, self.warp = subject, target, warp

    def __repr__(self) -> str:
        return f"<Counterfactual: {self.description}>"

    @property
    def description(self) -> str:
        return f"{describe(self.subject.own)} to {describe(self.target)}"

    @property
    def extrapolated(self) -> list[str]:
        """The conditions whose change reaches beyond what the model saw in training."""
        return extrapolated(self.subject.model.card.conditions, self.subject.own, self.target)

    @cached_property
    def image(self) -> np.ndarray:
        """The warped scan."""
        return self._whole("image")

    @cached_property
    def difference(self) -> np.ndarray:
        """The counterfactual minus the original."""
        return self._whole("difference")

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Local volume ratio on the counterfactual's anatomy: above 1 where it grew."""
        return self._whole("jacobian")

    @cached_property
    def displacement(self) -> np.ndarray:
        """u (X, Y, Z, 3) in LPS millimetres, with out(x) = in(x + u(x)). It points against the tissue's motion."""
        return self._whole("displacement")

    def save(self, folder: PathLike, *, overwrite: bool = False, progress: Progress = silent) -> None:
        """Write the four maps and provenance.json: all of them, or none."""
        export(self, Path(folder).expanduser(), overwrite=overwrite, progress=progress)

    def maps(self, names: Sequence[MapName], progress: Progress = silent) -> dict[MapName, np.ndarray]:
        """Several at once, which is quicker than one by one. They are not kept."""
        if not set(names) <= set(get_args(MapName)):
            raise InputError(f"Give a list of maps from {', '.join(get_args(MapName))}, not {names!r}.")
        scan = self.subject.scan.data
        maps = {
            name: np.empty((*scan.shape, 3), np.float32, order="F") if name == "displacement" else np.empty_like(scan)
            for name in names
        }
        on_view_axes = {name: self.subject.view_axes.apply(values) for name, values in maps.items()}
        self.warp.fill(on_view_axes, lambda done: progress(done, "Warping"))
        return maps

    def _whole(self, name: MapName) -> np.ndarray:
        return self.maps([name])[name]
