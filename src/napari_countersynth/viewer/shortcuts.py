"""Keys, as napari actions: they are listed in napari's Preferences, and can be changed there."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from napari import Viewer
from napari.settings import get_settings
from napari.utils.action_manager import action_manager

_PACKAGE = "napari-countersynth"


class Shortcut(NamedTuple):
    key: str
    description: str
    repeats: bool = False


# None of these is a key of napari's for the viewer, an image or labels.
SHORTCUTS = {
    "older": Shortcut(".", "One year older", repeats=True),
    "younger": Shortcut(",", "One year younger", repeats=True),
    "other_sex": Shortcut("S", "Toggle sex"),
    "reset": Shortcut("0", "Back to the person's own values"),
    "peek": Shortcut("Q", "Hold to see the original"),
    "difference": Shortcut("D", "Show or hide the difference"),
    "four_up": Shortcut("G", "Switch between one plane and the four-up view"),
    "compare": Shortcut("T", "Next way to compare two images"),
    "window_tool": Shortcut("W", "Switch between dragging the window and the crosshair"),
    "wide": Shortcut("H", "Hide or show napari's layer panels"),
    "accept": Shortcut("A", "Accept this case"),
    "reject": Shortcut("R", "Reject this case"),
    "unsure": Shortcut("U", "Mark this case unsure"),
    "note": Shortcut("N", "Type a note on this case"),
    "next_case": Shortcut("J", "Next case"),
    "previous_case": Shortcut("K", "Previous case"),
}


def tooltip(name: str) -> str:
    """The action's description, with the keys that it has now."""
    keys = get_settings().shortcuts.shortcuts.get(f"{_PACKAGE}:{name}", [SHORTCUTS[name].key])
    return SHORTCUTS[name].description + "".join(f" ({key})" for key in keys)


def register() -> None:
    """The user's own choice of a key, from napari's settings, comes before the default."""
    chosen = get_settings().shortcuts.shortcuts
    for name, shortcut in SHORTCUTS.items():
        action = f"{_PACKAGE}:{name}"
        action_manager.register_action(action, _command(name), f"CounterSynth: {shortcut.description}", Viewer)
        for key in chosen.get(action, [shortcut.key]):
            action_manager.bind_shortcut(action, key)


@cache
def _command(name: str) -> Callable[[Viewer], Any]:
    def press(viewer: Viewer) -> Callable[[], None] | None:
        docked = (widget for widget in viewer.window.dock_widgets.values() if hasattr(widget, "keys_of_countersynth"))
        widget = next(docked, None)
        return widget.keys_of_countersynth.press(name) if widget else None

    def press_again_and_again(viewer: Viewer) -> None:
        press(viewer)

    def press_once(viewer: Viewer) -> Iterator[None]:
        """napari does not repeat a generator, so a key that is held down cannot accept case after case."""
        release = press(viewer)
        yield
        if release:
            release()

    return press_again_and_again if SHORTCUTS[name].repeats else press_once
