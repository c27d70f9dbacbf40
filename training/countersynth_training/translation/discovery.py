"""Sort a folder's scans by patient, visit and contrast."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from napari_countersynth.cohorts.naming import Tokens, id_tokens, owners
from napari_countersynth.cohorts.table import read_table, split_name
from napari_countersynth.errors import InputError
from napari_countersynth.imaging.reading import SUFFIXES
from napari_countersynth.models.translator import contrast_name

Visit = dict[str, Path]
"""By contrast."""

_NOT_A_PLAIN_SCAN = re.compile(r"\w*mask|[ad]?seg|ce|gd|gad|post", re.IGNORECASE)


@dataclass
class Listing:
    visits: dict[str, list[Visit]] = field(default_factory=dict)
    """By patient."""
    problems: list[tuple[str, str]] = field(default_factory=list)


def list_visits(folder: Path, contrasts: Sequence[str], table: Path | None = None, split: str = "train") -> Listing:
    """The scans of the patients in `split`. Without a split column, everyone is in it.

    Privacy is per patient, so a patient is never guessed: a table's ID or a BIDS label must say who it is.
    """
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder.")
    listing = Listing()
    people = _people(
        table
        or next(
            iter(
                sorted(
                    folder.glob(
                        "participants.tsv",
                    )
                )
            ),
            None,
        )
    )
    found: dict[str, dict[str, dict[str, list[Path]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    names: dict[Tokens, str] = {}
    for path in image_files(folder):
        relative = path.relative_to(folder)
        contrast = _contrast(path.name, contrasts)
        if contrast is None:
            continue
        label = re.search(r"(?:^|/)(sub-[^\W_]+)", relative.as_posix(), re.IGNORECASE)
        claims = owners(relative, people) if people else {id_tokens(label[1])} if label else set()
        if len(claims) != 1:
            why = "fits no one row of the table" if people else "has no sub- label, and no --table says whose it is"
            listing.problems.append((relative.as_posix(), why))
            continue
        person = claims.pop()
        name, splits = people[person] if people else (names.setdefault(person, label[1] if label else ""), set())
        if splits <= {split}:
            found[name][_visit(relative, contrasts)][contrast].append(path)
    for name, visits in sorted(found.items()):
        listing.visits[name] = []
        for visit in visits.values():
            # Repeats of a contrast become visits of their own, with the first of each other contrast.
            for repeat in range(max(map(len, visit.values()))):
                listing.visits[name].append({c: paths[repeat % len(paths)] for c, paths in visit.items()})
    return listing


def _people(table: Path | None) -> dict[Tokens, tuple[str, set[str | None]]]:
    """Each person's ID and splits. Where some have a split, those without one are in none."""
    rows = [row for row in read_table(table) if "id" in row.values] if table else []
    has_splits = any("split" in row.values for row in rows)
    people: dict[Tokens, tuple[str, set[str | None]]] = {}
    for row in rows:
        _, splits = people.setdefault(id_tokens(row.values["id"]), (row.values["id"], set()))
        if has_splits:
            splits.add(split_name(row.values.get("split", "")))
    return people


def image_files(folder: Path) -> list[Path]:
    paths = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name not in ("derivatives", "sourcedata") and name[0] != "."]
        paths += [Path(parent, name) for name in files if name.lower().endswith(SUFFIXES) and name[0] != "."]
    return sorted(path for path in paths if path.suffix.lower() != ".img")


def _contrast(name: str, contrasts: Sequence[str]) -> str | None:
    words = re.findall(r"[A-Za-z][A-Za-z0-9]{0,15}", re.sub(r"^sub-[^\W_]+", "", name))
    if any(map(_NOT_A_PLAIN_SCAN.fullmatch, words)):
        return None
    named = [contrast_name(word) for word in words]
    # Scanners call a FLAIR "t2_flair", so the word T2 does not make one a T2.
    named = ["FLAIR"] if "FLAIR" in named else named
    return next((contrast for contrast in reversed(named) if contrast in contrasts), None)


def _visit(relative: Path, contrasts: Sequence[str]) -> str:
    """What the scans of one visit share: a BIDS session, or else the path without the names of contrasts."""
    text = relative.as_posix()
    if re.search(r"(^|/)sub-", text):
        return " ".join(sorted(set(re.findall(r"ses-[^\W_]+", text))))
    words = re.findall(r"[^\W_]+", text.upper())
    ignored = {*contrasts, *(f"{contrast}W" for contrast in contrasts), "T2", "MPRAGE", "NII", "GZ", "MGZ", "HDR"}
    return " ".join(word for word in words if word not in ignored)
