"""Errors whose message is written for the user."""


class InputError(ValueError):
    """A file, value or model that cannot be used. The message names the cause."""


class Cancelled(Exception):
    """Raised by a progress callback to stop the work that called it."""
