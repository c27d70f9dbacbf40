"""Pair each scan in a folder with its row in the table, and name whatever is left over."""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from countersynth_training.cohorts.table import Row, number, read_table, split_name
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.reading import SUFFIXES
from napari_countersynth.models.conditions import AGE, SEX

Tokens = tuple[str, ...]

_OTHER_IMAGES = re.compile(r"(?<![a-z])(t2w?|pdw?|flair|dti|dwi|mra|bold|t1ce|t1gd|mask|d?seg|aseg)(?![a-z])")
_T1 = re.compile(r"(?<![a-z])(t1w?|mprage)(?![a-z])")
_TABLE_SUFFIXES = (".tsv", ".csv", ".xls", ".xlsx", ".ods")
_NUMBERS_NOT_OF_PEOPLE = {"t", "ses", "session", "visit", "run", "site", "batch", "wave", "disc"}
_HELD_OUT_SHARE = 0.1


@dataclass
class Entry:
    """One scan of one person."""

    name: str
    person: str
    path: Path
    values: dict[str, str]


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)
    """The name of each row or file that is left out or incomplete, and why."""


def list_cohort(folder: Path, table: Path | None = None, sex_codes: Mapping[str, str] | None = None) -> Listing:
    """Match the T1 scans under `folder`, in BIDS or any other layout, to the people in its table."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    table = table or _only_table(folder)
    rows = read_table(table, _bids_sex_levels(table) | dict(sex_codes or {}))
    listing = Listing()
    people: dict[Tokens, list[Row]] = defaultdict(list)
    for row in rows:
        if "id" in row.values:
            people[_tokens(row.values["id"])].append(row)
        else:
            listing.problems.append((f"line {row.line}", "has no ID"))
    scans: dict[Tokens, list[Path]] = defaultdict(list)
    named = {folder / row.values["file"] for row in rows if "file" in row.values}
    for path in t1_scans(folder):
        if person := _owner(path.relative_to(folder), people):
            scans[person].append(path)
        elif path not in named:
            listing.problems.append((path.relative_to(folder).as_posix(), "has no row in the table"))
    for person, its_rows in people.items():
        _add_person(listing, folder, _with_bids_sessions(folder, its_rows), scans[person])
    return listing


def t1_scans(folder: Path) -> list[Path]:
    """The images under `folder` that are not named as another contrast, a mask or a BIDS derivative."""
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.name.lower().endswith(SUFFIXES)
        and path.suffix.lower() != ".img"  # the .hdr beside it stands for both
        and not _OTHER_IMAGES.search(path.name.lower())
        and not any(part in ("derivatives", "sourcedata") or part[0] == "." for part in path.relative_to(folder).parts)
    ]


def assign_splits(entries: Sequence[Entry], seed: int) -> dict[str, str]:
    """Each person's split: the table's, or else a seeded 80:10:10 draw."""
    stated = {entry.person: entry.values["split"] for entry in entries if "split" in entry.values}
    if stated:
        return stated
    people = sorted({entry.person for entry in entries})
    random.Random(seed).shuffle(people)
    held_out = max(1, round(_HELD_OUT_SHARE * len(people))) if len(people) > 2 else 0
    names = ["test"] * held_out + ["val"] * held_out + ["train"] * len(people)
    return dict(zip(people, names, strict=False))


def _only_table(folder: Path) -> Path:
    tables = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in _TABLE_SUFFIXES]
    tables = [path for path in tables if path.stem.lower() == "participants"] or tables
    if len(tables) != 1:
        raise InputError(f"{folder} holds {len(tables)} tables. Name the one that lists the people with --table.")
    return tables[0]


def _bids_sex_levels(table: Path) -> dict[str, str]:
    sidecar = table.with_suffix(".json")
    try:
        levels = json.loads(sidecar.read_bytes()).get("sex", {}).get("Levels", {}) if sidecar.is_file() else {}
        return {code: str(meaning) for code, meaning in levels.items()}
    except (ValueError, AttributeError) as error:
        raise InputError(f"{sidecar} is not a BIDS description of the table's columns.") from error


def _tokens(name: str) -> Tokens:
    """Runs of letters and of digits, so that sub-IXI012, ixi_12 and IXI012 are one person."""
    runs = re.findall(r"[^\W\d_]+|\d+", name.casefold().removeprefix("sub-"))
    return tuple(str(int(run)) if run.isdecimal() else run for run in runs)


def _owner(relative: Path, people: Mapping[Tokens, object]) -> Tokens | None:
    """The longest ID that starts a folder's name or else the file's, and ends where a word of that name does.

    Failing that, a bare number may follow letters, as 2 does in IXI002.
    """
    names = [re.split(r"[\W_]+", part.casefold().removeprefix("sub-")) for part in relative.parts]
    candidates = [_tokens(" ".join(words[:length])) for words in names for length in range(len(words), 0, -1)]
    for words in names:
        prefix, *rest = _tokens(words[0]) or ("",)
        if len(rest) == 1 and prefix not in _NUMBERS_NOT_OF_PEOPLE:
            candidates.append(tuple(rest))
    return next((candidate for candidate in candidates if candidate in people), None)


def _with_bids_sessions(folder: Path, rows: list[Row]) -> list[Row]:
    """One row for each visit, where BIDS keeps a table of the person's visits."""
    label = "sub-" + rows[0].values["id"].removeprefix("sub-")
    sessions = folder / label / f"{label}_sessions.tsv"
    if not sessions.is_file():
        return rows
    visits = read_table(sessions, key="session")
    return [Row(row.line, row.values | visit.values) for row in rows for visit in visits]


def _add_person(listing: Listing, folder: Path, rows: Sequence[Row], scans: Sequence[Path]) -> None:
    person = rows[0].values["id"]
    visits: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        visits[row.values.get("session") or row.values.get("file", "")].append(row)
    splits = {split_name(row.values["split"]) for row in rows if "split" in row.values}
    for visit, its_rows in visits.items():
        name = f"{person} {visit}" if len(visits) > 1 else person
        try:
            if None in splits or len(splits) > 1:
                raise InputError("its split must be one of train, val and test, and the same in each of its rows")
            values = _merged(its_rows)
            listing.entries.append(Entry(name, person, _scan_of(folder, values, scans), values))
            if missing := [column for column in ("age", "sex") if column not in values]:
                listing.problems.append(
                    (name, f"has no {' or '.join(missing)}, so only a model that needs none can use it")
                )
        except InputError as error:
            listing.problems.append((name, str(error)))


def _merged(rows: Sequence[Row]) -> dict[str, str]:
    """Repeated rows as one. Where they differ on age or sex, neither can be trusted."""
    columns: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for name, text in row.values.items():
            columns[name].add(_canonical(name, text))
    for name in ("age", "sex"):
        if len(columns.get(name, ())) > 1:
            lines = ", ".join(str(row.line) for row in rows)
            raise InputError(f"lines {lines} conflict on {name}: {', '.join(sorted(columns[name]))}")
    return {name: texts.pop() for name, texts in columns.items() if len(texts) == 1}


def _canonical(name: str, text: str) -> str:
    if name == "age":
        try:
            return f"{AGE.checked(number(text)):g}"
        except ValueError:
            return str(AGE.checked(text))
    if name == "split":
        return split_name(text) or text
    return SEX.checked(text) if name == "sex" else text


def _scan_of(folder: Path, values: Mapping[str, str], scans: Iterable[Path]) -> Path:
    if "file" in values:
        return folder / values["file"]
    found = list(scans)
    if "session" in values:
        session = _tokens(values["session"].removeprefix("ses-"))
        found = [path for path in found if _names_session(path.relative_to(folder), session)]
    found = [path for path in found if _T1.search(path.name.lower())] or found
    if not found:
        raise InputError("has no scan")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(f"has several scans ({names}); say which in a file or session column")
    return found[0]


def _names_session(relative: Path, session: Tokens) -> bool:
    pieces = re.split(r"[/_.]", relative.as_posix().casefold())
    return any(_tokens(piece.removeprefix("ses-")) == session and not piece.startswith("sub-") for piece in pieces)
