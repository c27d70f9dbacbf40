"""The sliders and toggles, built from the model's card."""

from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QGroupBox
from superqt import QElidingLabel

from napari_countersynth.models.bundle import Model
from napari_countersynth.models.conditions import Categorical, Continuous, Value, extrapolated
from napari_countersynth.viewer.controls import WARNING_COLOUR, Toggle, button, column, plain_tooltip, row, tint
from napari_countersynth.viewer.number_slider import NumberSlider
from napari_countersynth.viewer.session import Session
from napari_countersynth.viewer.shortcuts import tooltip


class SettingPanel(QGroupBox):
    def __init__(self, session: Session) -> None:
        super().__init__("Counterfactual")
        self._session = session
        self.controls: dict[str, NumberSlider | Toggle] = {}
        self.reset = button("Reset", f"{tooltip('reset')}, which give the original scan", self._reset)
        self.note = QElidingLabel()
        self.note.setTextFormat(Qt.TextFormat.PlainText)
        tint(self.note, WARNING_COLOUR)
        self._model: Model | None = None
        last = row(self.reset, self.note)
        last.setStretch(1, 1)
        self._layout = column(last)
        self._layout.setContentsMargins(4, 6, 4, 0)
        self.setLayout(self._layout)
        self.setMinimumWidth(1)  # a long name in the title must not widen the dock
        session.opened.connect(self._rebuild)
        session.setting_changed.connect(self._follow)
        self._rebuild()

    def _rebuild(self) -> None:
        """The controls stay while no subject is open, so that nothing jumps between two cases of a worklist."""
        model, original = self._session.model, self._session.original
        for control in self.controls.values():
            if isinstance(control, NumberSlider):
                control.stop()
        if model and model is not self._model:
            self._build(model)
        self.setTitle(f"Counterfactual of {original.name.replace('&', '&&')}" if original else "Counterfactual")
        self._follow()

    def _build(self, model: Model) -> None:
        for control in self.controls.values():
            control.hide()
            control.deleteLater()
        self._model, self.controls = model, {}
        for place, condition in enumerate(model.card.conditions):
            if isinstance(condition, Categorical):
                hint = tooltip("other_sex") if condition.name == "sex" else plain_tooltip(f"Change {condition.name}")
                control = Toggle(condition.levels, condition.name.capitalize(), dict.fromkeys(condition.levels, hint))
            else:
                control = NumberSlider(condition)
            control.chosen.connect(partial(_set, self._session, condition.name))
            self._layout.insertWidget(place, control)
            self.controls[condition.name] = control

    def _follow(self) -> None:
        session, setting = self._session, self._session.setting
        for name, value in setting.items():
            if name in self.controls:
                self.controls[name].display(value)
        conditions = session.model.card.conditions if session.model else []
        beyond = extrapolated(conditions, session.own, setting)
        spans = [
            "{} {:g} to {:g}".format(c.name, *c.trained_range)
            for c in conditions
            if c.name in beyond and isinstance(c, Continuous) and c.trained_range
        ]
        self.note.setText(f"Extrapolated: trained on {', '.join(spans)}" if spans else "")

    def _reset(self) -> None:
        for control in self.controls.values():
            if isinstance(control, NumberSlider):
                control.stop()
        self._session.reset()


def _set(session: Session, name: str, value: Value) -> None:
    session.set(**{name: value})
