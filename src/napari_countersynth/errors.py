"""Errors whose message is written for the user."""


class InputError(ValueError):
    """A file, value or model that cannot be used. The message names the cause."""


class Cancelled(Exception):
    """Raised by a progress callback to stop the work that called it."""


def explained(error: Exception) -> str:
    """What to show a user who has no console."""
    return str(error) if isinstance(error, InputError | OSError) else f"Something went wrong: {error!r}"
