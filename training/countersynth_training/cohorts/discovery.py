"""Pair each scan in a folder with its row in the table, and name whatever is left over."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from countersynth_training.cohorts.naming import Tokens, id_tokens, is_named_t1, names_session, owners, t1_scans
from countersynth_training.cohorts.table import Row, read_table, split_name
from napari_countersynth.errors import InputError
from napari_countersynth.models.conditions import AGE, SEX

_TABLE_SUFFIXES = (".tsv", ".csv", ".xls", ".xlsx", ".ods")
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
    codes = _bids_sex_levels(table) | dict(sex_codes or {})
    rows = read_table(table, codes)
    listing = Listing()
    people: dict[Tokens, list[Row]] = defaultdict(list)
    for row in rows:
        if "id" in row.values:
            people[id_tokens(row.values["id"])].append(row)
        else:
            listing.problems.append((f"line {row.line}", "has no ID"))

    scans: dict[Tokens, list[Path]] = defaultdict(list)
    named = {folder / row.values["file"] for row in rows if "file" in row.values}
    for path in (path for path in t1_scans(folder) if path not in named):
        relative = path.relative_to(folder)
        claims = owners(relative, people)
        if len(claims) == 1:
            scans[claims.pop()].append(path)
        else:
            ids = " or ".join(sorted(people[claim][0].values["id"] for claim in claims))
            why = f"could belong to {ids}; say whose it is in a file column" if claims else "has no row in the table"
            listing.problems.append((relative.as_posix(), why))
    for person, its_rows in people.items():
        try:
            _add_person(listing, folder, _with_bids_sessions(folder, its_rows, codes), scans[person])
        except InputError as error:
            listing.problems.append((its_rows[0].values["id"], str(error)))

    uses = Counter(entry.path for entry in listing.entries)
    listing.problems += [
        (e.name, f"shares {e.path.name} with another row") for e in listing.entries if uses[e.path] > 1
    ]
    listing.entries = [entry for entry in listing.entries if uses[entry.path] == 1]
    return listing


def assign_splits(entries: Sequence[Entry], seed: int) -> dict[str, str]:
    """Each person's split: the table's, or else about 80:10:10 by a hash, so that it holds when the cohort grows."""
    stated = {entry.person: entry.values["split"] for entry in entries if "split" in entry.values}
    return stated or drawn_splits([entry.person for entry in entries], seed)


def drawn_splits(people: Iterable[str], seed: int) -> dict[str, str]:
    draws = {p: int.from_bytes(hashlib.sha256(f"{seed}{id_tokens(p)}".encode()).digest()) / 2**256 for p in people}
    splits = {
        p: "test" if draw < _HELD_OUT_SHARE else "val" if draw > 1 - _HELD_OUT_SHARE else "train"
        for p, draw in draws.items()
    }
    if len(draws) > 2:  # a small cohort still needs someone in each
        ranked = sorted(draws, key=draws.__getitem__)
        splits |= {ranked[0]: "test", ranked[-1]: "val"}
    return splits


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


def _with_bids_sessions(folder: Path, rows: list[Row], sex_codes: Mapping[str, str]) -> list[Row]:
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


def _add_person(listing: Listing, folder: Path, rows: Sequence[Row], scans: Sequence[Path]) -> None:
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
            entries.append(Entry(name, person, _scan_of(folder, values, scans), values))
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
    if name == "age":
        return f"{AGE.checked(text.replace(',', '.')):g}"
    if name == "split":
        return split_name(text) or text
    return SEX.checked(text) if name == "sex" else text


def _scan_of(folder: Path, values: Mapping[str, str], scans: Iterable[Path]) -> Path:
    if "file" in values:
        return folder / values["file"]
    found = list(scans)
    if "session" in values:
        found = [path for path in found if names_session(path.relative_to(folder), values["session"])]
    found = [path for path in found if is_named_t1(path.name)] or found
    if not found:
        raise InputError("has no scan")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(f"has several scans ({names}); say which in a file or session column")
    return found[0]
