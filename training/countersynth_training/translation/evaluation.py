"""Score translators and baselines on a held-out split, through the code that users run."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from countersynth_training.translation.discovery import list_visits
from countersynth_training.translation.lookup import LookupTable, lookup_tables
from countersynth_training.translation.measures import bright_ml, measure, stripe_ratio, uncertainty_scores
from countersynth_training.translation.patients import read_patients
from countersynth_training.translation.recipe import Recipe
from napari_countersynth.cohorts.naming import id_tokens, owners
from napari_countersynth.errors import InputError
from napari_countersynth.files import files_under, staged
from napari_countersynth.imaging.orientation import Reorientation
from napari_countersynth.imaging.reading import SUFFIXES, load
from napari_countersynth.imaging.scan import Scan
from napari_countersynth.imaging.volume import Volume
from napari_countersynth.models.translator import Design, Translator, middle
from napari_countersynth.translation.brain import find_brain
from napari_countersynth.translation.result import Translation

RESULT_FILES = ("results.json", "results.md")
COLUMNS = {
    "psnr_db": "PSNR, dB",
    "ssim": "SSIM",
    "tumour_mae": "MAE in tumour",
    "tumour_signal": "tumour signal",
    "tumour_bright": "bright tumour found",
    "paper_mae": "paper: MAE",
    "paper_psnr_db": "paper: PSNR, dB",
    "paper_ssim": "paper: SSIM",
    "uncertainty_spearman": "uncertainty: Spearman",
    "uncertainty_top_over_bottom": "top tenth over bottom",
    "uncertainty_over_error": "expected over real error",
    "stripes": "stripes",
    "bright_ml": "bright, mL",
}

Direction = tuple[str, str]
Results = dict[str, dict[str, dict[str, dict[str, float]]]]
"""By direction, method, case and measure."""


@dataclass(frozen=True, eq=False)
class Case:
    """One visit. Its volumes are (X, Y, Z) on the source's RAS grid, with a median of 1 in the brain."""

    name: str
    scan: Scan | None
    """None for an archive's slice, which has no brain to find."""
    source: Tensor
    real: Tensor | None
    spacing_mm: np.ndarray
    tumour: Tensor | None = None


def evaluate(
    data: Path,
    models: Mapping[str, Translator],
    directions: Sequence[Direction],
    cache: Path,
    *,
    split: str = "test",
    table: Path | None = None,
    tumours: Path | None = None,
    lookup_data: Path | None = None,
    device: str | None = None,
) -> Results:
    """The lookup tables are fitted to the training split of `lookup_data`, or else of `data`.

    A visit without the target contrast is measured only for how much of its synthetic image is bright.
    """
    if data.is_dir() and not lookup_data and not list_visits(data, (), table).has_splits:
        raise InputError(
            f"{data} has no table with a split column, so its scans may be the very ones that were trained on. "
            "Add one, or for a cohort from elsewhere, name the training cohort with --lookup-data."
        )
    results: Results = {}
    for source, target in directions:
        cases = list(_cases(data, source, target, split, table, tumours, cache))
        if not cases:
            raise InputError(f"{data} has no {source} scans in its {split} split.")
        has_pairs = any(case.real is not None for case in cases)
        tables = (
            _fitted_tables(lookup_data or data, (source, target), cache, None if lookup_data else table)
            if has_pairs
            else []
        )
        rows: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)
        for case in tqdm(cases, f"{source} to {target}", disable=None):
            if case.real is not None:
                rows["copy the input"][case.name] = measure(case.source, case.real, case.spacing_mm, case.tumour)
                for its in tables:
                    rows[its.name][case.name] = measure(
                        its(case.source), case.real, case.spacing_mm, case.tumour, slice_scaled=its.slice_scaled
                    )
            for name, model in models.items():
                if (source, target) in model.card.directions:
                    rows[name][case.name] = _measured(model, case, (source, target), device)
        results[f"{source} to {target}"] = dict(rows)
    return results


def means(results: Results) -> dict[str, dict[str, dict[str, float]]]:
    """By direction, method and measure, over the cases that have the measure."""
    return {
        direction: {
            method: {
                key: round(float(np.mean(values)), 4)
                for key in COLUMNS
                if (values := [case[key] for case in cases.values() if key in case])
            }
            for method, cases in methods.items()
        }
        for direction, methods in results.items()
    }


def write_results(results: Results, out: Path, *, overwrite: bool) -> str:
    """Every case's measures as JSON, and their means as Markdown tables, which are returned."""
    lines = []
    for direction, methods in means(results).items():
        keys = [key for key in COLUMNS if any(key in row for row in methods.values())]
        count = max(map(len, results[direction].values()))
        lines += [f"## {direction}, mean of {count}", "", f"| | {' | '.join(COLUMNS[key] for key in keys)} |"]
        lines.append("| --- " * (len(keys) + 1) + "|")
        for method, row in methods.items():
            cells = [
                f"{row[key]:.{2 if abs(row[key]) > 3 else 4 if 'mae' in key else 3}f}" if key in row else ""
                for key in keys
            ]
            lines.append(f"| {method} | {' | '.join(cells)} |")
        lines.append("")
    with staged(out, RESULT_FILES, overwrite=overwrite) as scratch:
        (scratch / RESULT_FILES[0]).write_text(json.dumps(results, indent=1), encoding="utf-8")
        (scratch / RESULT_FILES[1]).write_text("\n".join(lines), encoding="utf-8")
    return "\n".join(lines)


def _measured(model: Translator, case: Case, direction: Direction, device: str | None) -> dict[str, float]:
    source, target = direction
    if case.scan is None:
        slab = case.source.permute(2, 0, 1).expand(1, model.card.design.slices, -1, -1)
        made, uncertainty, values = middle(model.generators(source, slab)[target].slabs).permute(1, 2, 0), None, {}
    else:
        result = Translation(case.scan, source, target, model=model, device=device).run()
        made, uncertainty = _on_ras_axes(result.image), result.uncertainty and _on_ras_axes(result.uncertainty)
        values = {"stripes": stripe_ratio(made)}
    if case.real is None:
        return values | {"bright_ml": bright_ml(made, case.spacing_mm)}
    values |= measure(made, case.real, case.spacing_mm, case.tumour, slice_scaled=model.card.design.scaling == "slice")
    return values | (uncertainty_scores(made, case.real, uncertainty) if isinstance(uncertainty, Tensor) else {})


def _on_ras_axes(scan: Scan) -> Tensor:
    return torch.from_numpy(Reorientation(scan.affine, scan.data.shape, "RAS").apply(scan.data).copy())


def _reader(direction: Direction, design: Design | None = None) -> Recipe:
    """A recipe that serves only to read a pair of contrasts."""
    return Recipe(name="reader", contrasts=direction, design=design or Design(), rounds=1, epochs=1)


def _fitted_tables(data: Path, direction: Direction, cache: Path, table: Path | None) -> list[LookupTable]:
    def pairs(design: Design) -> list[tuple[Tensor, Tensor]]:
        patients = read_patients(data, _reader(direction, design), cache, table)
        visits = [visit.stacks for patient in patients for visit in patient.visits if len(visit.stacks) == 2]
        if not visits:
            raise InputError(f"{data} has no pairs in its train split to fit lookup tables to. Use --lookup-data.")
        return [(stacks[direction[0]], stacks[direction[1]]) for stacks in visits]

    by_slice = [] if data.is_file() else [LookupTable(pairs(Design(scaling="slice")), "slice scale", "mean")]
    return lookup_tables(pairs(Design())) + by_slice


def _cases(
    data: Path, source: str, target: str, split: str, table: Path | None, tumours: Path | None, cache: Path
) -> Iterator[Case]:
    if data.is_file():
        for patient in read_patients(data, _reader((source, target)), cache, split=split):
            pair = [patient.visits[0].stacks[contrast].permute(1, 2, 0) for contrast in (source, target)]
            yield Case(patient.name, None, pair[0], pair[1], np.ones(3))
        return
    for name, visits in list_visits(data, (source, target), table, split).visits.items():
        if paths := next((visit for visit in visits if source in visit), None):
            scan = load(paths[source])
            own = find_brain(scan, source).unclipped()
            grid = (own.voxels.shape[1:], own.affine)
            real = find_brain(load(paths[target]), target).unclipped().on_grid(*grid)[0] if target in paths else None
            tumour = _tumour(tumours, name) if tumours else None
            yield Case(
                name, scan, own.voxels[0], real, own.spacing_mm, tumour.on_grid(*grid)[0] > 0.5 if tumour else None
            )


def _tumour(folder: Path, patient: str) -> Volume | None:
    for path in files_under(folder):
        if path.name.lower().endswith(SUFFIXES) and owners(path.relative_to(folder), {id_tokens(patient)}):
            labels = load(path)
            affine = Reorientation(labels.affine, labels.data.shape, "RAS").affine
            return Volume((_on_ras_axes(labels) > 0).float()[None], affine)
    return None
