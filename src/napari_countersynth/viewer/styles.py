"""What each live layer is called and how it looks. Colour scales are fixed, so they hold still."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.utils import Colormap

from napari_countersynth.counterfactual import glyphs
from napari_countersynth.counterfactual.warp import MapName, Warp

_MAX_DISPLACEMENT_MM = 6.0
_VOLUME_RATIOS = np.array([0.5, 0.75, 1.0, 1.5, 3.0])
# Clear in the middle, so that the anatomy shows wherever nothing changes.
_LOSS_TO_GAIN = [
    (0.3, 0.9, 1, 1),
    (0.1, 0.4, 1, 0.7),
    (0.5, 0.5, 0.5, 0),
    (1, 0.25, 0.1, 0.7),
    (1, 0.9, 0.2, 1),
]
_STILL_TO_FAST = [
    (0.3, 0, 0.4, 0),
    (0.6, 0.1, 0.55, 0.7),
    (0.9, 0.35, 0.3, 0.8),
    (1, 0.7, 0.1, 0.9),
    (1, 1, 0.7, 1),
]


@dataclass(frozen=True)
class MapStyle:
    map: MapName
    title: str
    hint: str
    unit: str = ""
    colormap: Colormap | str = "gray"
    limits: Callable[[float, float], tuple[float, float]] = lambda low, high: (low, high)
    """The contrast limits, from the scan's own."""

    def layer_arguments(self, window: tuple[float, float]) -> dict[str, Any]:
        return {
            "colormap": self.colormap,
            "contrast_limits": self.limits(*window),
            "interpolation2d": "linear",
            "rendering": {"image": "attenuated_mip", "difference": "translucent"}.get(self.map, "mip"),
            "blending": "translucent_no_depth",
            "rgb": False,
        }


@dataclass(frozen=True)
class GlyphStyle:
    glyphs: Callable[[Warp, glyphs.Plane | None], np.ndarray]
    title: str
    hint: str
    colour: str
    shape: str
    width_mm: float


STYLES: dict[str, MapStyle | GlyphStyle] = {
    "counterfactual": MapStyle("image", "counterfactual", "The scan at this setting. Hide it to see the original."),
    "difference": MapStyle(
        "difference",
        "difference",
        "Counterfactual minus original: blue is darker, orange is brighter.",
        "scan intensity",
        Colormap(_LOSS_TO_GAIN, name="countersynth difference"),
        lambda low, high: ((low - high) / 2, (high - low) / 2),
    ),
    "displacement": MapStyle(
        "magnitude",
        "displacement",
        "How far the tissue at each point has moved.",
        "mm",
        Colormap(_STILL_TO_FAST, name="countersynth displacement"),
        lambda low, high: (0, _MAX_DISPLACEMENT_MM),
    ),
    "volume_change": MapStyle(
        "jacobian",
        "volume change",
        "Local volume over the original's: blue shrank, orange grew.",
        "× original volume",
        Colormap(
            _LOSS_TO_GAIN,
            controls=(_VOLUME_RATIOS - _VOLUME_RATIOS[0]) / np.ptp(_VOLUME_RATIOS),
            name="countersynth volume",
        ),
        lambda low, high: (_VOLUME_RATIOS[0], _VOLUME_RATIOS[-1]),
    ),
    "grid": GlyphStyle(
        glyphs.grid_lines,
        "deformed grid",
        "A regular grid, carried along with the tissue.",
        "#4dd0e1",
        "line",
        0.35,
    ),
    "arrows": GlyphStyle(
        glyphs.arrows,
        f"arrows ×{glyphs.ARROW_MAGNIFICATION}",
        f"Where the original's tissue goes, drawn {glyphs.ARROW_MAGNIFICATION} times too long.",
        "#ffd54f",
        "arrow",
        0.45,
    ),
}

# A translation's maps, in medians of the brain.
UNCERTAINTY_STYLE: dict[str, Any] = {
    "colormap": Colormap(_STILL_TO_FAST, name="uncertainty"),
    "contrast_limits": (0.05, 0.6),
    "blending": "translucent_no_depth",
}
ERROR_STYLE: dict[str, Any] = {
    "colormap": Colormap(_LOSS_TO_GAIN, name="synthetic minus real"),
    "contrast_limits": (-1.0, 1.0),
    "blending": "translucent_no_depth",
}
