"""How slow work reports on itself."""

from collections.abc import Callable

Progress = Callable[[float, str], None]
"""Called with the fraction done and the step that starts now. It may raise `Cancelled`."""


def silent(fraction: float, step: str) -> None:
    """Report nothing."""
