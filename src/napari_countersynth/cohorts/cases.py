"""The scans to work through: all that a folder or a table holds, in any format, with or without ages."""

import contextlib
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from napari_countersynth.cohorts.demographics import Demographics, read_demographics
from napari_countersynth.cohorts.discovery import Entry, bids_sex_levels, match_scans, only_table, tables_in
from napari_countersynth.cohorts.naming import describes, may_be, scans_among
from napari_countersynth.cohorts.table import NoHeader, Row, number, read_table, split_name
from napari_countersynth.errors import InputError
from napari_countersynth.files import PathLike, files_under, stem
from napari_countersynth.imaging.dicom_series import Series, choose_series, list_series, numbered, sort_into_series
from napari_countersynth.imaging.reading import SUFFIXES, is_dicom, load
from napari_countersynth.imaging.scan import Scan
from napari_countersynth.progress import Progress, silent


@dataclass(frozen=True, eq=False)
class Case:
    """One scan of one person. Nothing is read until it is asked for."""

    name: str
    """The table's ID or the file's name. DICOM without an ID gets a code, since its folders are named for patients."""
    key: str
    """Stands for the scan in stored files, and holds when the cohort's folder is moved."""
    path: Path = field(repr=False)
    contrast: str = "T1"
    columns: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The case's row in the table."""
    study: Sequence[Series] = field(default=(), repr=False)
    """The DICOM series at `path`, where they have been listed already."""

    def load(self, series: int | str | Series | None = None) -> Scan:
        """Raises `SeveralSeries` where neither the descriptions nor the table's series column single one out."""
        if isinstance(series, Series):
            return load(series)
        if not self._series:
            return load(self.path)
        wanted = self.columns.get("series") if series is None else series
        return load(choose_series(self._likely_series() if wanted is None else self._series, wanted))

    def value(self, column: str) -> str | None:
        """The table's entry, with any decimal comma as a point."""
        text = self.columns.get(column)
        with contextlib.suppress(ValueError):
            return str(number(text)) if text and "," in text else text
        return text

    @cached_property
    def demographics(self) -> Demographics:
        """The table's age and sex, and the scan's own where the table has none."""
        known, tagged = Demographics(), read_demographics(self._series[0].files[0] if self._series else self.path)
        for name in ("age", "sex"):
            if name in self.columns:
                known.offer(name, self.columns[name], "the table")
            elif name in tagged.values:
                known.offer(name, tagged.values[name], tagged.sources[name])
        if len(known.values) < 2:
            known.problems += tagged.problems
        for name, value in tagged.values.items():
            stated = known.values.get(name, value)
            if abs(stated - value) > 1.5 if name == "age" else stated != value:
                known.problems.append(f"The table's {name} differs from that in {tagged.sources[name]} ({value}).")
        return known

    @cached_property
    def _series(self) -> Sequence[Series]:
        series = self.study or (list_series(self.path) if self.path.exists() and is_dicom(self.path) else ())
        if len({each.study for each in series}) > 1:
            raise InputError("Its folder holds several DICOM studies. Name one study's folder in the file column.")
        return series

    def _likely_series(self) -> Sequence[Series]:
        described = [series for series in self._series if describes(series.description, self.contrast)]
        possible = described or [series for series in self._series if may_be(series.description, self.contrast)]
        if not possible:
            raise InputError(f"No series is described as {self.contrast}. Give its number in a series column.")
        return [series for series in possible if not series.derived] or possible


@dataclass(frozen=True)
class Cohort:
    folder: Path
    table: Path | None
    cases: list[Case]
    problems: list[tuple[str, str]]
    """Each row or file that is left out, and why. These hold file names, so they are shown and never saved."""


def find_cases(
    source: PathLike,
    *,
    table: PathLike | None = None,
    split: str | None = None,
    sex_codes: Mapping[str, str] | None = None,
    contrast: str = "T1",
    progress: Progress = silent,
) -> Cohort:
    """The scans in a folder, by its table if it has one, or those that a table lists. `split` keeps one split."""
    source = Path(source).expanduser().resolve()
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    folder = source if source.is_dir() else source.parent
    table = Path(table).expanduser() if table else people_table(folder) if source.is_dir() else source
    codes = (bids_sex_levels(table) if table else {}) | dict(sex_codes or {})
    rows = _rows(table, codes) if table else []
    # A table that names every file may lie anywhere, such as among all of a user's documents.
    files = [] if rows and all("file" in row.values for row in rows) else list(files_under(folder))
    studies = _studies(folder, files, progress)
    paths = scans_among(files, contrast)
    if table:
        listing = match_scans(folder, rows, [*paths, *studies], codes, contrast)
        # What a listed scan lacks may yet be in its header, or be typed in.
        names = {entry.name for entry in listing.entries}
        entries, problems = listing.entries, [(name, why) for name, why in listing.problems if name not in names]
    else:
        entries, problems = [Entry("", "", path, {}) for path in [*paths, *studies]], []
    if split:
        wanted = split_name(split) or split
        entries = [entry for entry in entries if entry.values.get("split") == wanted]
        splits = {row.values.get("id"): split_name(row.values.get("split", "")) for row in rows}
        problems = [(name, why) for name, why in problems if splits.get(name) in (wanted, None)]
    if not entries:
        listed = "".join(f"\n  {name}: {why}" for name, why in problems[:10])
        raise InputError(f"{source} holds no {contrast} scan{f' in the split {split}' if split else ''}.{listed}")
    stems = Counter(stem(entry.path) for entry in entries)
    cases = [_case(folder, entry, contrast, studies.get(entry.path, ()), stems) for entry in entries]
    return Cohort(folder, table, cases, problems)


def people_table(folder: Path) -> Path | None:
    """The folder's table of people, if any. Tables of other things, such as exported verdicts, are passed over."""
    tables = [path for path in tables_in(folder) if _lists_people(path)]
    return only_table(folder, tables) if tables else None


def _lists_people(table: Path) -> bool:
    try:
        _rows(table, {})
    except InputError as error:
        return not isinstance(error, NoHeader)
    return True


def _rows(table: Path, sex_codes: Mapping[str, str]) -> list[Row]:
    """Where there is a file column and no ID, each file stands for its person."""
    try:
        return read_table(table, sex_codes)
    except NoHeader:
        try:
            rows = read_table(table, sex_codes, key="file")
        except NoHeader:
            raise NoHeader(f"{table} has no header row with an ID column or a file column.") from None
    return [Row(r.line, r.values | {"id": r.values["file"]} if "file" in r.values else r.values) for r in rows]


def _studies(folder: Path, files: Sequence[Path], progress: Progress) -> dict[Path, list[Series]]:
    """Each DICOM study, by the topmost folder that it has to itself, or else by its first file."""
    studies = defaultdict(list)
    for series in sort_into_series(files, progress):
        if series.is_volume:
            studies[series.study].append(series)
    tenants: Counter[Path] = Counter()
    for each in studies.values():
        tenants.update({home for series in each for file in series.files for home in file.parents})
    places = {}
    for each in studies.values():
        first = each[0].files[0]
        own = [home for home in first.parents if tenants[home] == 1 and folder in home.parents]
        places[own[-1] if own else first] = numbered(each)
    return dict(sorted(places.items()))


def _case(folder: Path, entry: Entry, contrast: str, study: Sequence[Series], stems: Counter[str]) -> Case:
    relative = entry.path.relative_to(folder) if entry.path.is_relative_to(folder) else entry.path
    key = study[0].study if study else hashlib.sha256(os.fsencode(relative.as_posix())).hexdigest()[:16]
    named_by_file = not entry.name or ("file" in entry.values and entry.name.endswith(entry.values["file"]))
    if not named_by_file:
        name = entry.name
    elif study:
        name = study[0].study_code
    elif not entry.path.name.lower().endswith(SUFFIXES):
        name = f"case-{key[:8]}"
    else:
        name = stem(entry.path) if stems[stem(entry.path)] == 1 else relative.as_posix()
    return Case(name, key, entry.path, contrast, entry.values, study)
