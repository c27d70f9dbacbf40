"""Evaluate some models on one split, and write the results and the report."""

import base64
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from tqdm import tqdm

from countersynth_training.cohorts.cache import Cohort
from countersynth_training.devices import training_device
from countersynth_training.evaluation.fid import PlaneFeatures
from countersynth_training.evaluation.figures import all_figures
from countersynth_training.evaluation.measurement import measure
from countersynth_training.evaluation.methods import Method
from countersynth_training.evaluation.reference import OLD, YOUNG, Reference
from countersynth_training.evaluation.summary import SECTIONS, Table, summarise, summarise_real
from napari_countersynth.errors import InputError
from napari_countersynth.files import check_writable, staged
from napari_countersynth.models.bundle import SHIPPED_MODEL, Model
from napari_countersynth.models.conditions import AGE, SEX

RESULTS_FILE, REPORT_FILE = "results.json", "report.html"
REAL = "real people"


def evaluate(
    cohort: Cohort,
    models: Sequence[str | Path],
    out: Path,
    *,
    split: str = "test",
    predictor_epochs: int = 60,
    fid_network: str | None = None,
    device: str | None = None,
    update_cards: bool = False,
    overwrite: bool = False,
) -> Path:
    """Give the report's path. With no `models`, the shipped one is evaluated."""
    check_writable(out, [RESULTS_FILE, REPORT_FILE], overwrite=overwrite)
    if update_cards and not models:
        raise InputError("Name the bundles whose cards are to be updated.")
    methods, chosen = (
        _named([Method.load(source) for source in models or [SHIPPED_MODEL]]),
        training_device(device),
    )
    for name, method in methods.items():
        _check_fit(name, method, cohort, split)
    reference = Reference(cohort, split, predictor_epochs, PlaneFeatures(fid_network) if fid_network else None, chosen)
    people = range(len(reference.people))
    measurements = {
        name: [measure(method, reference, index, chosen) for index in tqdm(people, name, unit="person")]
        for name, method in methods.items()
    }
    tables = {REAL: summarise_real(reference)} | {name: summarise(reference, its) for name, its in measurements.items()}
    context = {
        "cohort": cohort.index.name,
        "split": split,
        "people": len(people),
        "follow_up_people": sum(bool(person.follow_ups) for person in reference.people),
        "region_source": cohort.index.region_source,
        "fid_network": Path(fid_network).name if fid_network and Path(fid_network).is_file() else fid_network,
    }
    columns = {name: _as_json(table) for name, table in tables.items()}
    hashes = {name: method.model.card.weights_sha256 for name, method in methods.items() if method.model}
    results = context | {"weights_sha256": hashes, "columns": columns}
    with staged(out, [RESULTS_FILE, REPORT_FILE], overwrite=overwrite) as scratch:
        (scratch / RESULTS_FILE).write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
        (scratch / REPORT_FILE).write_text(_report(results, all_figures(reference, measurements)), encoding="utf-8")
    for name, method in methods.items():
        if update_cards and method.model and method.path:
            card = method.model.card
            card = card.model_copy(
                update={"results": card.results | {split: context | {"model": columns[name], REAL: columns[REAL]}}}
            )
            Model(card, method.model.generator).save(method.path, overwrite=True)
    return out / REPORT_FILE


def _check_fit(name: str, method: Method, cohort: Cohort, split: str) -> None:
    """Refuse now what would otherwise fail, or mislead, after the predictors have trained."""
    records = cohort.split(split, [AGE, SEX])
    if missing := {record.name for record in records} & dict(cohort.unusable(method.conditions)).keys():
        raise InputError(f"The model '{name}' needs values that these scans lack: {', '.join(sorted(missing))}.")
    seen = set(method.model.card.training_scans if method.model else ())
    if leaked := [record.name for record in records if record.fingerprint in seen]:
        raise InputError(f"The model '{name}' was trained on these scans of the {split} split: {', '.join(leaked)}.")
    for condition in method.conditions:
        if (
            condition.name == "age"
            and condition.kind != "categorical"
            and not condition.limits[0] <= YOUNG < OLD <= condition.limits[1]
        ):
            raise InputError(f"Evaluation compares ages {YOUNG:g} to {OLD:g}, which the model '{name}' does not span.")


def _named(methods: Sequence[Method]) -> dict[str, Method]:
    """Runs of one recipe share its name, so repeats are numbered."""
    names = [REAL, "real", *(method.name for method in methods)]
    return {m.name if names.count(m.name) == 1 else f"{m.name} ({n})": m for n, m in enumerate(methods, start=1)}


def _as_json(table: Table) -> dict[str, Any]:
    return {
        section: {
            row: {key: float(f"{x:.4g}") if math.isfinite(x) else None for key, x in estimate._asdict().items()}
            for row, estimate in rows.items()
        }
        for section, rows in table.items()
    }


def _report(results: dict[str, Any], figures: dict[str, bytes]) -> str:
    rows = {
        section: [row for table in results["columns"].values() for row in table.get(section, {})]
        for section in SECTIONS
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("countersynth_training.evaluation", "."), autoescape=True
    )
    return templates.get_template("report.html.jinja").render(
        results=results,
        sections={section: list(dict.fromkeys(names)) for section, names in rows.items() if names},
        figures={caption: base64.b64encode(png).decode() for caption, png in figures.items()},
    )
