"""Read the TOML files that decide a training run."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from napari_countersynth.errors import InputError
from napari_countersynth.models.storage import summarise

RecipeType = TypeVar("RecipeType", bound=BaseModel)


def built_in(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def load_recipe(kind: type[RecipeType], folder: Path, source: str | Path, overrides: Sequence[str]) -> RecipeType:
    """A recipe in `folder` or a TOML file, changed by `overrides` such as "grid.spacing_mm=4.2"."""
    try:
        fields = _fields(folder, source)
        for override in overrides:
            fields = _merged(fields, tomllib.loads(override))
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"The recipe '{source}' is not valid: {summarise(error)}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"The recipe '{source}', or a --set value, is not TOML (text needs quotes): {error}"
        ) from error


def _fields(folder: Path, source: str | Path) -> dict[str, Any]:
    """A file's settings, over those of the built-in recipe that it names as its `base`."""
    names = built_in(folder)
    path = folder / f"{source}.toml" if source in names else Path(source)
    if not path.is_file():
        raise InputError(f"The recipe '{source}' is neither a file nor one of: {', '.join(names)}.")
    fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    base = fields.pop("base", None)
    if base is not None and base not in names:
        raise InputError(f"A recipe's base must be one of {', '.join(names)}, not '{base}'.")
    return _merged(_fields(folder, base), fields) if base else fields


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in changes.items()
    }
