"""The sliders and toggles, built from the model's card."""

from functools import partial

from qtpy.QtWidgets import QGroupBox, QPushButton, QVBoxLayout

from napari_countersynth.models.conditions import Categorical, Continuous, Value, extrapolated
from napari_countersynth.viewer.controls import WARNING_COLOUR, NumberSlider, Toggle, plain_label
from napari_countersynth.viewer.session import Session


class SettingPanel(QGroupBox):
    def __init__(self, session: Session) -> None:
        super().__init__("Counterfactual")
        self._session = session
        self.controls: dict[str, NumberSlider | Toggle] = {}
        self.reset = QPushButton("Reset")
        self.reset.setToolTip("Back to the person's own values, which give the original scan")
        self.reset.clicked.connect(self._reset)
        self.note = plain_label()
        self.note.setStyleSheet(f"color: {WARNING_COLOUR}")
        self._layout = QVBoxLayout(self)
        self._layout.addWidget(self.reset)
        self._layout.addWidget(self.note)
        session.opened.connect(self._rebuild)
        session.setting_changed.connect(self._follow)
        self._rebuild()

    def _rebuild(self) -> None:
        for control in self.controls.values():
            control.hide()
            control.deleteLater()
        model = self._session.model
        self.controls = {}
        for row, condition in enumerate(model.card.conditions if model else ()):
            control = (
                Toggle(condition.levels, condition.name.capitalize())
                if isinstance(condition, Categorical)
                else NumberSlider(condition)
            )
            control.chosen.connect(partial(_set, self._session, condition.name))
            self._layout.insertWidget(row, control)
            self.controls[condition.name] = control
        original = self._session.original
        self.setTitle(f"Counterfactual of {original.name.replace('&', '&&')}" if original else "Counterfactual")
        self.setEnabled(model is not None)
        self._follow()

    def _follow(self) -> None:
        session, setting = self._session, self._session.setting
        for name, control in self.controls.items():
            control.display(setting[name])
        conditions = session.model.card.conditions if session.model else []
        beyond = extrapolated(conditions, session.own, setting)
        spans = [
            "{} {:g} to {:g}".format(c.name, *c.trained_range)
            for c in conditions
            if c.name in beyond and isinstance(c, Continuous) and c.trained_range
        ]
        # A blank line holds the place, so the controls do not jump as the note comes and goes.
        self.note.setText(f"Extrapolated: trained on {', '.join(spans)}" if spans else " ")

    def _reset(self) -> None:
        for control in self.controls.values():
            if isinstance(control, NumberSlider):
                control.stop()
        self._session.reset()


def _set(session: Session, name: str, value: Value) -> None:
    session.set(**{name: value})
