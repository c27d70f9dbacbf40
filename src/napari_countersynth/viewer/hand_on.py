"""The buttons that write something for others: the result files, a report, a movie and a strip."""

from collections.abc import Callable
from typing import Any

from qtpy.QtWidgets import QWidget

from napari_countersynth.counterfactual.export import FILES
from napari_countersynth.viewer.controls import button, row
from napari_countersynth.viewer.file_dialogs import ask_for_folder, ask_where_to_save, may_replace
from napari_countersynth.viewer.message_line import MessageLine
from napari_countersynth.viewer.session import Session

_NO_FACE = "The face is left out."


class HandOnBar(QWidget):
    def __init__(self, session: Session, message: MessageLine) -> None:
        super().__init__()
        self._session, self._message = session, message
        self.overwrite = False
        """Whether Export replaces earlier results without asking."""
        self.export = button("Export…", "Save the counterfactual, its maps and provenance in a folder", self._export)
        self.report = button("Report…", f"One HTML page of planes, maps, volumes and checks. {_NO_FACE}", self._report)
        self.movie = button("Movie…", f"Three planes through every age, at the chosen sex. {_NO_FACE}", self._movie)
        self.strip = button("Strip…", f"A figure of several ages side by side. {_NO_FACE}", self._strip)
        self.setLayout(row(self.export, self.report, self.movie, self.strip))

    def _export(self) -> None:
        folder = ask_for_folder(self, "Export into")
        if folder and (may_replace(self, paths := [folder / name for name in FILES], agreed=self.overwrite)):
            with self._message.refusals():
                self._session.export(folder, overwrite=any(path.exists() for path in paths))

    def _report(self) -> None:
        self._save(self._session.write_report, "report", {".html": "Web page"})

    def _movie(self) -> None:
        self._save(self._session.write_movie, "movie", {".mp4": "Video", ".gif": "Animation"})

    def _strip(self) -> None:
        self._save(self._session.write_strip, "strip", {".png": "Image", ".pdf": "Document"})

    def _save(self, write: Callable[..., Any], what: str, kinds: dict[str, str]) -> None:
        name = f"{self._session.subject.scan.name}_synthetic_{what}{next(iter(kinds))}"
        if path := ask_where_to_save(self, f"Save the {what}", name, kinds):
            with self._message.refusals():
                write(path, overwrite=path.exists())
