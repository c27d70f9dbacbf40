"""What a file's name and folders say about whose scan it is, and of what kind."""

import os
import re
from collections.abc import Container
from pathlib import Path

from napari_countersynth.imaging.reading import SUFFIXES

Tokens = tuple[str, ...]

_T1 = re.compile(r"t1w?|mprage")
_OTHER_CONTRASTS = re.compile(r"t2w?|t2starw?|pdw?|flair|dti|dwi|mra|bold|sbref|epi|asl|phasediff|magnitude\d?")
_NEVER_T1 = re.compile(r"t1ce|t1gd|t1map|\w*mask|[ad]?seg")
_NUMBERS_NOT_OF_PEOPLE = {"t", "ses", "session", "visit", "run"}


def t1_scans(folder: Path) -> list[Path]:
    """The images under `folder` that are not named as another contrast, a mask or a BIDS derivative."""
    paths = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name not in ("derivatives", "sourcedata") and name[0] != "."]
        # A .hdr stands for the .img beside it.
        images = (name for name in files if name.lower().endswith(SUFFIXES) and not name.lower().endswith(".img"))
        paths += [Path(parent, name) for name in images if name[0] != "." and _may_be_t1(name)]
    return sorted(paths)


def is_named_t1(name: str) -> bool:
    return any(map(_T1.fullmatch, _words(name)))


def id_tokens(name: str) -> Tokens:
    """Runs of letters and of digits, so that sub-IXI012, ixi_12 and IXI012 are one person."""
    runs = re.findall(r"[^\W\d_]+|\d+", name.casefold().removeprefix("sub-"))
    return tuple(str(int(run)) if run.isdecimal() else run for run in runs)


def owners(relative: Path, people: Container[Tokens]) -> set[Tokens]:
    """Everyone whom the file or one of its folders is named for.

    That is the longest ID that starts the name and ends where a word does. Failing that, a bare number may follow
    letters, as 2 does in IXI002.
    """
    found = set()
    for part in relative.parts:
        words = _words(part)
        candidates = [id_tokens(" ".join(words[:length])) for length in range(len(words), 0, -1)]
        prefix, *rest = id_tokens(words[0]) or ("",)
        if len(rest) == 1 and prefix not in _NUMBERS_NOT_OF_PEOPLE:
            candidates.append(tuple(rest))
        found.update([candidate for candidate in candidates if candidate in people][:1])
    return found


def names_session(relative: Path, session: str) -> bool:
    pieces = re.split(r"[/_.]", relative.as_posix().casefold())
    wanted = id_tokens(session.casefold().removeprefix("ses-"))
    return any(id_tokens(piece.removeprefix("ses-")) == wanted and not piece.startswith("sub-") for piece in pieces)


def _may_be_t1(name: str) -> bool:
    words = _words(name)
    return not any(map(_NEVER_T1.fullmatch, words)) and (
        is_named_t1(name) or not any(map(_OTHER_CONTRASTS.fullmatch, words))
    )


def _words(name: str) -> list[str]:
    return re.split(r"[\W_]+", name.casefold().removeprefix("sub-"))
