"""Where the dock says what happened."""

from collections.abc import Iterator
from contextlib import contextmanager

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel

from napari_countersynth.errors import InputError, explained
from napari_countersynth.viewer.controls import plain_tooltip

NOTICE = "For research only. Not a medical device."
_LONGEST = 330


class MessageLine(QLabel):
    def __init__(self, text: str = NOTICE) -> None:
        super().__init__(text)
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        # A long path has no place to wrap at, and would otherwise widen the dock.
        self.setMinimumWidth(1)

    def say(self, text: str = NOTICE) -> None:
        """Of a very long message, the middle goes to the tooltip, so that the controls keep their room."""
        half = _LONGEST // 2
        self.setText(text if len(text) <= _LONGEST else f"{text[:half]} … {text[-half:]}")
        self.setToolTip(plain_tooltip(text))

    def show_error(self, error: Exception) -> None:
        self.say(explained(error))

    @contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except (InputError, OSError) as error:
            self.show_error(error)
