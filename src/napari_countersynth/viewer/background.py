"""Run slow work off the main thread, and hand its result back on it."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from qtpy.QtCore import QObject, QTimer, Signal

from napari_countersynth.errors import Cancelled
from napari_countersynth.progress import Progress

_POLL_MS = 15
REST_MS = 250
"""How long a slider stands still before slow work on its setting begins."""


@dataclass
class _Job:
    deliver: Callable[[Any], None]
    future: Future = field(default_factory=Future)
    cancelled: bool = False
    status: tuple[float, str] = (0.0, "")

    def report(self, fraction: float, step: str) -> None:
        if self.cancelled:
            raise Cancelled
        self.status = (fraction, step)


class Deferred(QObject):
    """Calls that are asked for before the next turn of the event loop, or before a rest, happen once."""

    def __init__(self, call: Callable[[], None], parent: QObject | None = None) -> None:
        """With a `parent` widget, nothing is called once that has been deleted."""
        super().__init__(parent)
        self._call, self._timer = call, QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._run)

    @property
    def pending(self) -> bool:
        return self._timer.isActive()

    def request(self, *_: object) -> None:
        """Takes any arguments, so that it can be connected to any event."""
        self._timer.start(0)

    def after(self, milliseconds: int) -> None:
        self._timer.start(milliseconds)

    def cancel(self) -> None:
        self._timer.stop()

    def flush(self) -> None:
        if self.pending:
            self.cancel()
            self._run()

    def _run(self) -> None:
        self._call()


class Background(QObject):
    """One job at a time. The worker never touches Qt: the main thread polls it, so closing a window is safe."""

    progressed = Signal(float, str)
    ended = Signal()
    failed = Signal(Exception)

    def __init__(self) -> None:
        super().__init__()
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="countersynth")
        self._job: _Job | None = None
        self._error: Exception | None = None
        self._timer = QTimer(self)
        self._timer.setInterval(_POLL_MS)
        self._timer.timeout.connect(self._poll)

    @property
    def busy(self) -> bool:
        return self._job is not None

    def start(self, work: Callable[[Progress], Any], deliver: Callable[[Any], None]) -> None:
        """Cancel the current job, if any, and begin this one."""
        self.cancel()
        job = self._job = _Job(deliver)
        job.future = self._pool.submit(work, job.report)
        self._timer.start()

    def cancel(self) -> None:
        self._error = None
        if job := self._job:
            # The worker holds the job until it stops, and must not be the last to hold a widget.
            job.cancelled, job.deliver = True, lambda _: None
            job.future.cancel()
            self._end()

    def wait(self) -> None:
        """Block until the job is delivered. Raises its error, even one that was already shown."""
        while self._job:
            self._finish(self._job)
        error, self._error = self._error, None
        if error:
            raise error

    def finish(self) -> None:
        """Block until the job in hand is delivered, but not any that its delivery starts."""
        if self._job:
            self._finish(self._job)

    def _poll(self) -> None:
        if self._job and self._job.future.done():
            self._finish(self._job)
        elif self._job:
            self.progressed.emit(*self._job.status)

    def _finish(self, job: _Job) -> None:
        error = job.future.exception()
        self._end()
        if isinstance(error, Exception):
            self._error = error
            self.failed.emit(error)
        else:
            job.deliver(job.future.result())

    def _end(self) -> None:
        self._job = None
        self._timer.stop()
        self.ended.emit()
