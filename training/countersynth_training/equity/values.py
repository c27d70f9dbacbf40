"""Values as callers give them. Audits use these too, and so need not wait for torch."""

import math
from collections.abc import Sequence
from typing import Any


def plain(value: Any) -> Any:
    """A tensor or array of one element, as that element."""
    return value.item() if hasattr(value, "item") and math.prod(value.shape) == 1 else value


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
