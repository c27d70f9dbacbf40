"""The reader, writer and sample that napari.yaml names. None of them imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from napari_countersynth.imaging.reading import SUFFIXES, load
from napari_countersynth.imaging.sample import load_sample
from napari_countersynth.viewer.scan_layers import LayerData, scan_from_layer_data, scan_layer_data


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[LayerData]] | None:
    return _read if all(each.name.lower().endswith(SUFFIXES) for each in _paths(path)) else None


def write_scan(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    """Save on the scan's own grid. napari's dialog has already asked before replacing a file."""
    scan_from_layer_data(data, attributes["metadata"]).save(path, overwrite=True)
    return [path]


def sample_brain() -> list[LayerData]:
    return [scan_layer_data(load_sample())]


def _read(path: str | list[str]) -> list[LayerData]:
    return [scan_layer_data(load(each)) for each in _paths(path)]


def _paths(path: str | list[str]) -> list[Path]:
    return [Path(each) for each in (path if isinstance(path, list) else [path])]
