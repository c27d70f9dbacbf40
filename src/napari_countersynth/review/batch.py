"""Do one job for each case of a cohort: past any bad scan, and on from where an earlier run stopped."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from napari_countersynth.cohorts.cases import Case, Cohort
from napari_countersynth.errors import InputError
from napari_countersynth.files import check_writable, file_sha256, staged_file, write_csv
from napari_countersynth.progress import Progress

FORMAT_VERSION = 1
RECORD_FOLDER = ".countersynth"
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Task:
    """What is to be written for one case."""

    files: Sequence[Path]
    recipe: dict[str, Any]
    """Everything but the scan that the files depend on."""
    write: Callable[[bool], None]
    """Called with whether the files may be replaced."""


@dataclass
class Outcome:
    """The names of the cases, by what became of them."""

    written: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    """Those that an earlier run wrote from the same scan, model and settings."""
    failed: dict[str, str] = field(default_factory=dict)
    """Each with its cause."""


def run_batch(
    job: str, cohort: Cohort, out: Path, plan: Callable[[Case, str], Task], *, overwrite: bool, progress: Progress
) -> Outcome:
    """`plan` is given each case and a file name for it. The failures are also listed in `out`, as `job`-failed.csv."""
    check_writable(out, [], overwrite=overwrite)
    outcome = Outcome()
    for index, (case, name) in enumerate(zip(cohort.cases, _file_names(cohort.cases), strict=True)):
        progress(index / len(cohort.cases), case.name)
        try:
            wrote = _run(case, plan(case, name), out / RECORD_FOLDER / f"{job}-{name}.json", overwrite)
            (outcome.written if wrote else outcome.kept).append(case.name)
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            outcome.failed[case.name] = _without_paths(str(error) or type(error).__name__, case)
    progress(1.0, "")
    listed = out / f"{job}-failed.csv"
    if outcome.failed:
        with staged_file(listed, overwrite=True, inputs=[cohort.table]) as scratch:
            write_csv(scratch, [("case", "cause"), *outcome.failed.items()])
    else:
        listed.unlink(missing_ok=True)
    return outcome


def _run(case: Case, task: Task, record: Path, overwrite: bool) -> bool:
    """False if the files are there already. A record says what they were made from, and whether they are whole."""
    scan = [each.key for each in case.study] or (file_sha256(case.path) if case.path.is_file() else case.key)
    recipe = json.dumps([scan, case.columns.get("series"), task.recipe], sort_keys=True, default=str)
    begun = {"format_version": FORMAT_VERSION, "recipe": hashlib.sha256(recipe.encode()).hexdigest(), "done": False}
    earlier = record.read_text() if record.is_file() else ""
    started, finished = json.dumps(begun), json.dumps(begun | {"done": True})
    if not overwrite and earlier == finished and all(file.is_file() for file in task.files):
        return False
    replace = overwrite or earlier in (started, finished)
    if not replace and (there := next((file for file in task.files if file.exists()), None)):
        raise InputError(
            f"{there.name} exists, from another scan or other settings. "
            "Choose another place, or overwrite it (--overwrite, overwrite=True)."
        )
    _note(record, started)
    task.write(replace)
    _note(record, finished)
    return True


def _note(record: Path, text: str) -> None:
    with staged_file(record, overwrite=True) as scratch:
        scratch.write_text(text)


def _file_names(cases: Sequence[Case]) -> list[str]:
    """IDs are free text. Each becomes a plain name that is its own even where letter case does not count."""
    names = [re.sub(r"[^\w.-]+", "_", case.name).strip("._")[:_LONGEST_NAME] for case in cases]
    uses = Counter(name.casefold() for name in names)
    return [
        name if name and uses[name.casefold()] == 1 else f"{name}_{case.key[:8]}"
        for name, case in zip(names, cases, strict=True)
    ]


def _without_paths(message: str, case: Case) -> str:
    """A DICOM folder is often named for its patient."""
    message = message.removeprefix(f"{case.path}: ")
    message = re.sub(rf"{re.escape(str(case.path))}([/\\][^']*)?", "the scan", message)
    return message[0].upper() + message[1:] if message.startswith("the scan") else message
