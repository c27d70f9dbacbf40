"""What a canvas says of a synthetic layer."""

import re
import textwrap

from napari.layers import Layer

from napari_countersynth.counterfactual.result import Counterfactual
from napari_countersynth.imaging.scan import SYNTHETIC_MARK
from napari_countersynth.models.conditions import describe
from napari_countersynth.viewer.scan_layers import PLACEMENT_KEY, is_synthetic

CAPTION_KEY = "countersynth_caption"
"""In a layer's metadata: what a canvas says while the layer can be seen."""
_CAPTION_WIDTH = 22


def caption_of(layer: Layer) -> str:
    """Its own caption, or else the mark over what it shows. A real layer needs none."""
    if CAPTION_KEY in layer.metadata or not is_synthetic(layer):
        return layer.metadata.get(CAPTION_KEY, "")
    name, description = layer.name.replace(f"({SYNTHETIC_MARK})", ""), layer.metadata[PLACEMENT_KEY].description
    phrases = re.split(r"[()]|(?=to age )", name if description in name else description)
    return "\n".join(
        [SYNTHETIC_MARK, *(line for each in phrases for line in textwrap.wrap(each.strip(), _CAPTION_WIDTH))]
    )


def setting_caption(result: Counterfactual) -> str:
    beyond = "\nextrapolated" if result.extrapolated else ""
    return f"{SYNTHETIC_MARK}\n{describe(result.target)}\nfrom {describe(result.subject.own)}{beyond}"
