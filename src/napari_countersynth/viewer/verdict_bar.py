"""The current case of a worklist, its verdict and its note. It is always in sight while a worklist is open."""

from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLineEdit, QWidget
from superqt import QElidingLabel

from napari_countersynth.cohorts.cases import Case
from napari_countersynth.viewer.background import Deferred
from napari_countersynth.viewer.controls import button, column, row
from napari_countersynth.viewer.message_line import MessageLine
from napari_countersynth.viewer.review_session import Review
from napari_countersynth.viewer.shortcuts import tooltip

_DECISIONS = ("accept", "unsure", "reject")
_SETTLE_MS = 400
"""How long a case is on screen before it can be judged, so that a double press cannot judge one unseen."""


class VerdictBar(QWidget):
    def __init__(self, review: Review, message: MessageLine) -> None:
        super().__init__()
        self._review, self._message = review, message
        self._noted: tuple[Case, str] | None = None
        """The case, and the thing judged, that the note field is about."""
        self._drafts: dict[tuple[Case, str] | None, str] = {}
        """What the field held when each case was left, for a note that could not be saved, as while preparing."""
        self._seen: Case | None = None
        # Counted from the next turn of the event loop, by when any key that was waiting has arrived.
        self._arriving, self._settling = Deferred(self._settle, self), Deferred(self._follow, self)
        self.title = QElidingLabel()
        self.title.setTextFormat(Qt.TextFormat.PlainText)
        self.previous = button("◀", tooltip("previous_case"), partial(self.step, -1))
        self.next = button("▶", tooltip("next_case"), partial(self.step, 1))
        self.buttons = {name: button(name.capitalize(), tooltip(name), partial(self.mark, name)) for name in _DECISIONS}
        for each in self.buttons.values():
            each.setCheckable(True)
        for arrow in (self.previous, self.next):
            arrow.setFixedWidth(30)
        self.note = QLineEdit()
        self.note.setPlaceholderText("Note: press N, type, then Enter")
        self.note.setToolTip(f"{tooltip('note')}. A note without a verdict is saved as unsure when you move on.")
        self.note.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.note.editingFinished.connect(self._save_note)
        self.note.returnPressed.connect(review.session.workspace.take_keyboard)
        self.setLayout(column(self.title, row(self.previous, *self.buttons.values(), self.next), self.note))
        review.changed.connect(self._follow)
        self._follow()

    def mark(self, decision: str, *, advance: bool = True) -> None:
        with self._message.refusals():
            verdict = self._review.mark(decision, self.note.text(), advance=advance)
            if not self._review.failed:
                left = self._review.open_cases()
                self._message.say(
                    f"Saved: {verdict.case}, {decision}. " + (f"{left} to go." if left else "All are done.")
                )
        self._follow()

    def step(self, by: int) -> None:
        self.keep_note()
        self._review.step(by)

    def keep_note(self) -> None:
        """Before moving on, so that what was typed is never lost."""
        if self._review.worklist and self.note.text().strip() and not self._review.verdict():
            self.mark("unsure", advance=False)
        self._save_note()

    def _save_note(self) -> None:
        verdict = self._review.verdict() if self._review.worklist else None
        if verdict and verdict.note != self.note.text():
            with self._message.refusals():
                self._review.set_note(self.note.text())

    def _settle(self) -> None:
        self._settling.after(_SETTLE_MS)

    def _follow(self) -> None:
        review, worklist = self._review, self._review.worklist
        self.setVisible(worklist is not None)
        if worklist is None:
            return
        case, verdict = worklist.current, review.verdict()
        seen = None if review.waiting else case
        if seen is not self._seen:
            self._seen = seen
            self._arriving.request()
        state = "preparing…" if review.waiting else review.plan.of
        self.title.setText(f"{worklist.index + 1} of {len(worklist)}: {case.name}, {state}")
        for decision, each in self.buttons.items():
            each.setChecked(verdict is not None and verdict.decision == decision)
            each.setEnabled(not (review.waiting or self._arriving.pending or self._settling.pending))
        self.previous.setEnabled(worklist.index > 0)
        self.next.setEnabled(worklist.index < len(worklist) - 1)
        if self._noted != (case, review.plan.of) or (verdict and not self.note.hasFocus()):
            self._drafts[self._noted], self._noted = self.note.text(), (case, review.plan.of)
            self.note.setText(verdict.note if verdict else self._drafts.get(self._noted, ""))
