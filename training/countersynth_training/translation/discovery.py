"""Sort a folder's scans by patient, visit and contrast."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from napari_countersynth.cohorts.discovery import only_table, tables_in
from napari_countersynth.cohorts.naming import Tokens, describes, id_tokens, owners, scans_among
from napari_countersynth.cohorts.table import read_table, split_name
from napari_countersynth.errors import InputError
from napari_countersynth.files import files_under

Visit = dict[str, Path]
"""By contrast."""

_BIDS_LABEL = re.compile(r"(?:^|/)(sub-[^\W_]+)", re.IGNORECASE)


@dataclass
class Listing:
    has_splits: bool
    visits: dict[str, list[Visit]] = field(default_factory=dict)
    """By patient."""
    problems: list[tuple[str, str]] = field(default_factory=list)


@dataclass
class _Person:
    name: str
    splits: set[str | None] = field(default_factory=set)
    scans: list[tuple[str, Path]] = field(default_factory=list)
    """Each one's contrast, and its path within the folder."""


def list_visits(folder: Path, contrasts: Sequence[str], table: Path | None = None, split: str = "train") -> Listing:
    """The scans of the patients in `split`. Without a split column, everyone is in it.

    Privacy is per patient, so a patient is never guessed: a table's ID or a BIDS label must say who it is.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    tables, files = [table] if table else tables_in(folder), list(files_under(folder))
    people = _listed_people(only_table(folder, tables)) if tables else _labelled_people(folder, files)
    listing = Listing(has_splits=any(person.splits for person in people.values()))
    for contrast in contrasts:
        for path in (path for path in scans_among(files, contrast) if describes(path.name, contrast)):
            relative = path.relative_to(folder)
            claims = owners(relative, people) if tables else set(map(id_tokens, _label(relative)))
            if len(claims) == 1:
                people[claims.pop()].scans.append((contrast, relative))
            else:
                why = "fits no one row of the table" if tables else "has no sub- label, and no table says whose it is"
                listing.problems.append((relative.as_posix(), why))
    for person in sorted(people.values(), key=lambda person: person.name):
        if len(person.splits) > 1 or None in person.splits:
            listing.problems.append((person.name, "its split must be one of train, val and test, in all its rows"))
        elif person.scans and person.splits <= {split}:
            visits = _visits(person.scans, contrasts)
            listing.visits[person.name] = [{c: folder / path for c, path in visit.items()} for visit in visits]
    return listing


def _listed_people(table: Path) -> dict[Tokens, _Person]:
    rows = [row.values for row in read_table(table) if "id" in row.values]
    has_splits = any("split" in row for row in rows)
    people: dict[Tokens, _Person] = {}
    for row in rows:
        person = people.setdefault(id_tokens(row["id"]), _Person(row["id"]))
        if has_splits:
            person.splits.add(split_name(row.get("split", "")))
    return people


def _labelled_people(folder: Path, files: Sequence[Path]) -> dict[Tokens, _Person]:
    return {id_tokens(label): _Person(label) for path in files for label in _label(path.relative_to(folder))}


def _label(relative: Path) -> list[str]:
    """The BIDS label, if there is one."""
    return _BIDS_LABEL.findall(relative.as_posix())[:1]


def _visits(scans: Sequence[tuple[str, Path]], contrasts: Sequence[str]) -> list[Visit]:
    """A visit is a BIDS session or a folder. Where a folder repeats a contrast, the files' names tell visits apart."""

    def place(path: Path, with_name: bool) -> str:
        if _label(path):
            return " ".join(sorted(set(re.findall(r"ses-[^\W_]+", path.as_posix()))))
        text = path.parent.as_posix() + (f" {path.name.split('.')[0]}" if with_name else "")
        words = re.findall(r"[^\W_]+", text.casefold())
        return " ".join(word for word in words if not any(describes(word, name) for name in (*contrasts, "T2")))

    uses = Counter((place(path, False), contrast) for contrast, path in scans)
    crowded = {folder for (folder, _), count in uses.items() if count > 1}
    groups: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for contrast, path in scans:
        groups[place(path, place(path, False) in crowded)][contrast].append(path)
    # Repeats within a session become visits of their own.
    return [
        {contrast: paths[repeat % len(paths)] for contrast, paths in group.items()}
        for _, group in sorted(groups.items())
        for repeat in range(max(map(len, group.values())))
    ]
