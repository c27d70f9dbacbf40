"""Pair each scan in a folder with its row in the table, and name whatever is left over."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from napari_countersynth.cohorts.naming import Tokens, id_tokens, is_named, names_session, owners, scans_among
from napari_countersynth.cohorts.table import TABLE_SUFFIXES, Row, read_table, split_name
from napari_countersynth.errors import InputError
from napari_countersynth.files import files_under
from napari_countersynth.models.conditions import AGE, SEX, checked_values

NO_ROW = "has no row in the table"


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
    """Match the T1 scans under `folder`, in BIDS or any other layout, to the people in its table.

    Anyone whose age or sex is not one that models take is left out.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    table = table or only_table(folder, tables_in(folder))
    codes = bids_sex_levels(table) | dict(sex_codes or {})
    listing = match_scans(folder, read_table(table, codes), scans_among(files_under(folder)), codes)
    for entry in list(listing.entries):
        try:
            checked_values([], {name: entry.values.get(name) for name in ("age", "sex")})
        except InputError as error:
            listing.entries.remove(entry)
            listing.problems.append((entry.name, str(error)))
    return listing


def match_scans(
    folder: Path, rows: Sequence[Row], paths: Iterable[Path], sex_codes: Mapping[str, str], contrast: str = "T1"
) -> Listing:
    """Give each row the one of `paths` that is named for its person, or else the one in its file column."""
    listing = Listing()
    people: dict[Tokens, list[Row]] = defaultdict(list)
    for row in rows:
        if "id" in row.values:
            people[id_tokens(row.values["id"])].append(row)
        else:
            listing.problems.append((f"line {row.line}", "has no ID"))

    scans: dict[Tokens, list[Path]] = defaultdict(list)
    named = {folder / row.values["file"] for row in rows if "file" in row.values}
    for path in (path for path in paths if path not in named):
        relative = path.relative_to(folder)
        claims = owners(relative, people)
        if len(claims) == 1:
            scans[claims.pop()].append(path)
        else:
            ids = " or ".join(sorted(people[claim][0].values["id"] for claim in claims))
            why = f"could belong to {ids}; say whose it is in a file column" if claims else NO_ROW
            listing.problems.append((relative.as_posix(), why))
    for person, its_rows in people.items():
        try:
            _add_person(listing, folder, with_bids_sessions(folder, its_rows, sex_codes), scans[person], contrast)
        except InputError as error:
            listing.problems.append((its_rows[0].values["id"], str(error)))

    uses = Counter(entry.path for entry in listing.entries)
    listing.problems += [
        (e.name, f"shares {e.path.name} with another row") for e in listing.entries if uses[e.path] > 1
    ]
    listing.entries = [entry for entry in listing.entries if uses[entry.path] == 1]
    return listing


def tables_in(folder: Path) -> list[Path]:
    """The participants table, or else every table. Excel's lock files start with a tilde."""
    tables = [p for p in sorted(folder.iterdir()) if p.suffix.lower() in TABLE_SUFFIXES and p.name[0] not in ".~"]
    return [path for path in tables if path.stem.lower() == "participants"] or tables


def only_table(folder: Path, tables: Sequence[Path]) -> Path:
    if len(tables) != 1:
        raise InputError(f"{folder} holds {len(tables)} tables. Name the one that lists the people (--table).")
    return tables[0]


def bids_sex_levels(table: Path) -> dict[str, str]:
    """The sex codes in the table's JSON sidecar. One that gives ages in another unit than years is refused."""
    sidecar = table.with_suffix(".json")
    try:
        columns = json.loads(sidecar.read_bytes()) if sidecar.is_file() else {}
        levels = {code: str(meaning) for code, meaning in columns.get("sex", {}).get("Levels", {}).items()}
        unit = columns.get("age", {}).get("Units", "").casefold()
    except (ValueError, AttributeError) as error:
        raise InputError(f"{sidecar} is not a BIDS description of the table's columns.") from error
    if unit.startswith(("month", "week", "day")):
        raise InputError(f"{sidecar} says that ages are in {unit}. Give ages in years.")
    return levels


def with_bids_sessions(folder: Path, rows: list[Row], sex_codes: Mapping[str, str]) -> list[Row]:
    """One row for each visit, where BIDS keeps a table of the person's visits."""
    label = "sub-" + rows[0].values["id"].removeprefix("sub-")
    sessions = folder / label / f"{label}_sessions.tsv"
    visits = read_table(sessions, sex_codes, key="session") if sessions.is_file() else []
    # The participants table's age is the first visit's. A later visit without its own has none.
    return [
        Row(row.line, {name: text for name, text in row.values.items() if name != "age" or not later} | visit.values)
        for row in rows
        for later, visit in enumerate(visits)
    ] or rows


def _add_person(listing: Listing, folder: Path, rows: Sequence[Row], scans: Sequence[Path], contrast: str) -> None:
    person = rows[0].values["id"]
    splits = {split_name(row.values["split"]) for row in rows if "split" in row.values}
    if None in splits or len(splits) > 1:
        raise InputError("its split must be one of train, val and test, and the same in each of its rows")
    visits: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        visits[row.values.get("session") or row.values.get("file", "")].append(row)
    entries = []
    for visit, its_rows in visits.items():
        name = f"{person} {visit}".strip() if len(visits) > 1 else person
        try:
            values, conflicts = _merged(its_rows)
            entries.append(Entry(name, person, _scan_of(folder, values, scans, contrast), values))
        except InputError as error:
            listing.problems.append((name, str(error)))
            continue
        if missing := [column for column in ("age", "sex") if column not in values]:
            listing.problems.append(
                (name, f"has no {' or '.join(missing)}, so only a model that needs none can use it")
            )
        if conflicts:
            listing.problems.append((name, f"its rows conflict on {', '.join(conflicts)}, which it therefore lacks"))
    listing.entries += entries
    if len(entries) == len(visits):
        unused = [path for path in scans if path not in {entry.path for entry in entries}]
        listing.problems += [(path.relative_to(folder).as_posix(), "has no row of its own") for path in unused]


def _merged(rows: Sequence[Row]) -> tuple[dict[str, str], list[str]]:
    """Repeated rows as one, and the columns on which they differ. On age, sex or file, that is an error."""
    columns: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        for name, text in row.values.items():
            columns[name].add(_canonical(name, text))
    conflicts = [name for name, texts in columns.items() if len(texts) > 1 and name != "id"]
    for name in sorted({"age", "sex", "file"}.intersection(conflicts)):
        lines = ", ".join(str(row.line) for row in rows)
        raise InputError(f"lines {lines} conflict on {name}: {', '.join(sorted(columns[name]))}")
    return {name: texts.pop() for name, texts in columns.items() if len(texts) == 1}, conflicts


def _canonical(name: str, text: str) -> str:
    """One spelling for each value. A bad one stays as it was typed."""
    with contextlib.suppress(InputError):
        if name == "age":
            return f"{AGE.checked(text.replace(',', '.')):g}"
        if name == "sex":
            return SEX.checked(text)
    return split_name(text) or text if name == "split" else text


def _scan_of(folder: Path, values: Mapping[str, str], scans: Iterable[Path], contrast: str) -> Path:
    if "file" in values:
        return folder / values["file"]
    found = list(scans)
    if "session" in values:
        found = [path for path in found if names_session(path.relative_to(folder), values["session"])]
    found = [path for path in found if is_named(path.name, contrast)] or found
    if not found:
        raise InputError("has no scan")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(f"has several scans ({names}); say which in a file or session column")
    return found[0]
