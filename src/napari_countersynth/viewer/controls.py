"""Small controls that know nothing of sessions."""

import html
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import QElapsedTimer, QSignalBlocker, Qt, QTimer, Signal
from qtpy.QtGui import QColor, QHideEvent, QLinearGradient, QPainter, QPaintEvent
from qtpy.QtWidgets import (
    QBoxLayout,
    QButtonGroup,
    QComboBox,
    QDoubleSpinBox,
    QGridLayout,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QLayout,
    QPushButton,
    QSizePolicy,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)
from superqt import QDoubleSlider

from napari_countersynth.models.conditions import Continuous

WARNING_COLOUR = "#e08a00"
GOOD_COLOUR = "#3a9d5d"
_SWEEP_MS = 6000
_FRAME_MS = 16


def plain_label(text: str = "") -> QLabel:
    """Wraps, and never reads a file's or model's name as markup."""
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    return label


def plain_tooltip(text: str) -> str:
    """Qt reads a tooltip as markup if it looks like it, so users' text is escaped, which also makes it wrap."""
    return f"<p style='white-space: pre-wrap'>{html.escape(text)}</p>"


def tint(label: QLabel, colour: str) -> None:
    label.setStyleSheet(f"color: {colour}" if colour else "")


def button(text: str, hint: str, action: Callable[[], object]) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(hint)
    # Space and Enter would otherwise press it again, long after it was clicked.
    made.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    made.clicked.connect(lambda: action())
    return made


def row(*members: QWidget | QLayout) -> QBoxLayout:
    return _filled(QHBoxLayout(), members)


def column(*members: QWidget | QLayout | None) -> QBoxLayout:
    """None takes up the spare room."""
    return _filled(QVBoxLayout(), members)


def _filled(layout: QBoxLayout, members: Sequence[QWidget | QLayout | None]) -> QBoxLayout:
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for member in members:
        if member is None:
            layout.addStretch()
        elif isinstance(member, QLayout):
            layout.addLayout(member)
        else:
            layout.addWidget(member, int(isinstance(member, Table)))
    return layout


class Toggle(QWidget):
    """Rows of buttons, of which one is down."""

    chosen = Signal(object)

    def __init__(
        self, levels: Sequence[str], title: str = "", hints: Mapping[str, str] | None = None, columns: int = 6
    ) -> None:
        super().__init__()
        self.buttons = {level: QPushButton(level.replace("&", "&&"), checkable=True) for level in levels}  # type: ignore[call-overload]
        self._group = QButtonGroup(self)
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(3)
        if title:
            layout.addWidget(plain_label(title), 0, 0)
        for index, (level, each) in enumerate(self.buttons.items()):
            each.setToolTip((hints or {}).get(level, ""))
            each.setFocusPolicy(Qt.FocusPolicy.TabFocus)
            self._group.addButton(each, index)
            layout.addWidget(each, index // columns, bool(title) + index % columns)
            layout.setColumnStretch(bool(title) + index % columns, 1)
        self._group.idClicked.connect(self._on_click)

    @property
    def level(self) -> str:
        return list(self.buttons)[self._group.checkedId()]

    def display(self, level: object) -> None:
        if level in self.buttons:
            self.buttons[str(level)].setChecked(True)

    def _on_click(self, index: int) -> None:
        self.chosen.emit(list(self.buttons)[index])


class Choice(QComboBox):
    """It never keeps the keyboard, where a shortcut's letter would choose another item."""

    chosen = Signal()

    def __init__(self, hint: str) -> None:
        super().__init__()
        self._items: dict[str, object] = {}
        self.setToolTip(hint)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.activated.connect(self.chosen)

    @property
    def value(self) -> Any:
        return self._items.get(self.currentText())

    def offer(self, items: Mapping[str, object], value: object) -> None:
        if list(items) != list(self._items):
            self.clear()
            self.addItems(items)
        self._items = dict(items)
        self.setCurrentIndex(next((index for index, each in enumerate(items.values()) if each == value), -1))


class Table(QTableWidget):
    """Read-only rows of text."""

    def __init__(self, widths: Mapping[str, int], numbers_from: int | None = None) -> None:
        """`widths` are in pixels, by heading, with 0 for the column that takes the rest."""
        super().__init__(0, len(widths))
        self._numbers_from = len(widths) if numbers_from is None else numbers_from
        self.setHorizontalHeaderLabels(widths)
        headings, sides = QHeaderView(Qt.Orientation.Horizontal), QHeaderView(Qt.Orientation.Vertical)
        self.setHorizontalHeader(headings)
        self.setVerticalHeader(sides)
        for index, width in enumerate(widths.values()):
            if width:
                headings.resizeSection(index, width)
            else:
                headings.setSectionResizeMode(index, QHeaderView.ResizeMode.Stretch)
        sides.hide()
        sides.setMinimumSectionSize(1)
        sides.setDefaultSectionSize(self.fontMetrics().height() + 3)
        self.setStyleSheet("QHeaderView::section { padding: 1px }")
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        self.setSelectionBehavior(QTableWidget.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableWidget.SelectionMode.SingleSelection)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.setMinimumHeight(70)

    def fill(self, rows: Sequence[Sequence[str]]) -> None:
        self.setRowCount(len(rows))
        for down, cells in enumerate(rows):
            for across, text in enumerate(cells):
                if (item := self.item(down, across)) is None:
                    self.setItem(down, across, item := QTableWidgetItem())
                    if across >= self._numbers_from:
                        item.setTextAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
                item.setText(text)


class _TrainedRange(QWidget):
    """A line under a slider, coloured where the slider goes beyond the training data."""

    def __init__(self, condition: Continuous) -> None:
        super().__init__()
        self._condition = condition
        self.setFixedHeight(3)

    def paintEvent(self, event: QPaintEvent | None) -> None:
        limits = self._condition.limits
        first, last = np.interp(self._condition.trained_range or limits, limits, (0, self.width())).astype(int).tolist()
        painter = QPainter(self)
        painter.fillRect(0, 0, first, self.height(), QColor(WARNING_COLOUR))
        painter.fillRect(last, 0, self.width() - last, self.height(), QColor(WARNING_COLOUR))


class NumberSlider(QWidget):
    """A continuous slider with a number box, and a play button that sweeps it to and fro."""

    chosen = Signal(object)

    def __init__(self, condition: Continuous) -> None:
        super().__init__()
        self._limits = low, high = condition.limits
        self.slider = QDoubleSlider(Qt.Orientation.Horizontal)
        self.number = QDoubleSpinBox()
        self.number.setDecimals(max(0, 2 - int(np.floor(np.log10(high - low)))))
        self.number.setSuffix(f" {condition.unit}".rstrip())
        self.number.setKeyboardTracking(False)
        step = 10 ** (1 - self.number.decimals())
        for control in (self.slider, self.number):
            control.setRange(low, high)
            control.setSingleStep(step)
            control.valueChanged.connect(self._choose)
            control.setToolTip(f"The {condition.name} to show this brain at")
        # So that the next key is a shortcut again.
        self.number.editingFinished.connect(self.number.clearFocus)
        self.slider.setPageStep(5 * step)
        self.play = QPushButton("Play")
        self.play.setCheckable(True)
        self.play.setToolTip(f"Sweep the {condition.name} up and down")
        self.play.toggled.connect(self._set_playing)
        self.slider.sliderPressed.connect(self.stop)
        self._clock, self._timer, self._phase = QElapsedTimer(), QTimer(self), 0.0
        self._timer.timeout.connect(self._advance)

        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setVerticalSpacing(2)
        for place, widget in enumerate((plain_label(condition.name.capitalize()), self.number, self.play)):
            layout.addWidget(widget, 0, place)
        layout.addWidget(self.slider, 1, 0, 1, 3)
        layout.addWidget(_TrainedRange(condition), 2, 0, 1, 3)

    def display(self, value: object) -> None:
        for control in (self.slider, self.number):
            with QSignalBlocker(control):
                control.setValue(float(str(value)))

    def stop(self) -> None:
        self.play.setChecked(False)

    def hideEvent(self, event: QHideEvent | None) -> None:
        self.stop()

    def _choose(self, value: float) -> None:
        """To the number box's precision, so that what is shown is what is saved."""
        self.chosen.emit(float(np.clip(round(value, self.number.decimals()), *self._limits)))

    def _set_playing(self, playing: bool) -> None:
        self.play.setText("Pause" if playing else "Play")
        self._phase = float(np.interp(self.slider.value(), self._limits, (0, 1)))
        self._clock.start()
        self._timer.start(_FRAME_MS) if playing else self._timer.stop()

    def _advance(self) -> None:
        """By the clock, so a slow machine drops frames and keeps the pace."""
        phase = (self._phase + self._clock.elapsed() / _SWEEP_MS) % 2
        self._choose(float(np.interp(1 - abs(1 - phase), (0, 1), self._limits)))


class ColourScale(QWidget):
    """A colour bar, with its limits and unit under it."""

    _BAR = 8

    def __init__(self, unit: str) -> None:
        super().__init__()
        self.unit, self.limits, self._colours = unit, (0.0, 1.0), np.zeros((2, 4))
        self.setFixedHeight(self._BAR + self.fontMetrics().height() + 2)

    def display(self, colours: np.ndarray, limits: Sequence[float]) -> None:
        self._colours, self.limits = colours, (limits[0], limits[1])
        self.update()

    def paintEvent(self, event: QPaintEvent | None) -> None:
        gradient = QLinearGradient(0, 0, self.width(), 0)
        for place, colour in zip(np.linspace(0, 1, len(self._colours)), self._colours, strict=True):
            gradient.setColorAt(place, QColor.fromRgbF(*colour.clip(0, 1).tolist()))
        painter = QPainter(self)
        painter.fillRect(0, 0, self.width(), self._BAR, QColor("#404040"))
        painter.fillRect(0, 0, self.width(), self._BAR, gradient)
        flags = Qt.AlignmentFlag
        low, high = (f"{limit:.4g}" for limit in self.limits)
        for text, side in ((low, flags.AlignLeft), (self.unit, flags.AlignHCenter), (high, flags.AlignRight)):
            painter.drawText(self.rect(), side | flags.AlignBottom, text)
