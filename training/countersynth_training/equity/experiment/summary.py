"""The experiments' report, from every seed that all of a design's methods have finished."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from countersynth_training.checkpoints import MODEL_FOLDER
from countersynth_training.equity import report
from countersynth_training.equity.auditing import Audit
from countersynth_training.equity.experiment.bank import COUNTERSYNTH, ELASTIC, LGAN, REAL
from countersynth_training.equity.experiment.designs import DESIGNS, OLDER, YOUNGER
from countersynth_training.equity.experiment.generators import CONDITIONS, run_folder
from countersynth_training.equity.experiment.study import Study, Trial
from countersynth_training.equity.predictions import Predictions
from countersynth_training.equity.scoring import estimate
from countersynth_training.pictures import upright_plane
from napari_countersynth.models.bundle import read_card

_ENOUGH_SEEDS = 8
_CLASSES = {"sex": ("F", "M"), "load": ("low load", "high load"), "age": ()}


def write_report(study: Study) -> None:
    figures = {"What the predictors see. All but the first column are SYNTHETIC": _examples(study)}
    title = f"Equity experiments on {study.cohort.index.name}"
    report.write(study.out, title, _method(study), list(sections(study)), figures=figures, overwrite=True)


def sections(study: Study) -> Iterator[report.Section]:
    for (name, design), percent in itertools.product(DESIGNS.items(), range(100)):
        by_seed = (study.trials([name], [percent], [seed]) for seed in itertools.count())
        rounds = list(itertools.takewhile(lambda trials: all(study.path(t).exists() for t in trials), by_seed))
        if rounds:
            audit = Audit(_predictions(study, rounds))
            size = np.mean([len(study.outcome(trials[0]).trained_on) for trials in rounds])
            scored = sum(audit.people.values())
            paragraphs = [f"Seeds: {len(rounds)}. Each trains on about {size:.0f} people; {scored} are scored in all."]
            if len(rounds) < _ENOUGH_SEEDS:
                paragraphs.append("With so few seeds, the intervals understate the spread between them.")
            paragraphs += _gap(audit) if design.minority == "M" else []
            scarce = {YOUNGER: audit.groups[0], OLDER: audit.groups[-1], "M": "men", None: None}[design.minority]
            yield report.Section(f"{design.title}: {percent}% {design.share_of}", audit, paragraphs, scarce)


def _predictions(study: Study, rounds: Sequence[Sequence[Trial]]) -> Predictions:
    """`rounds` holds each seed's trials, one for each method."""
    design = DESIGNS[rounds[0][0].design]
    scored = [study.cases(trials[0])[1] for trials in rounds]
    cases, classes, names = list(itertools.chain(*scored)), _CLASSES[design.target], study.subgroups(design)
    truth = np.array([case.values[design.target] for case in cases])
    outputs = {
        trials[0].method.name: np.concatenate([study.outcome(trial).outputs for trial in trials])
        for trials in zip(*rounds, strict=True)
    }
    return Predictions(
        truth=(truth == "M").astype(int) if design.target == "sex" else truth,
        models={name: (values > 0).astype(int) if classes else values for name, values in outputs.items()},
        groups=np.array([names.index(study.subgroup(design, case.person.age, case.person.sex)) for case in cases]),
        group_names=names,
        people=np.unique([case.person.record.person for case in cases], return_inverse=True)[1],
        classes=classes,
        positive=1 if classes else None,
        runs=np.repeat(np.arange(len(rounds)), [len(each) for each in scored]),
    )


def _gap(audit: Audit) -> list[str]:
    """The paper's headline: how much of men's excess error under ERM each method takes away."""
    women, men = audit.resampled(audit.base).T
    gap = estimate(men - women)
    lines = [f"Under {audit.base}, men's error minus women's is {report.shown(gap, '+')} years."]
    if not gap.value > 0:
        return [f"{lines[0]} There is no gap to close."]
    closed = {model: -audit.change(model, "men").value / gap.value for model in audit.models[1:]}
    if not gap.low > 0:
        shares = "; ".join(f"{model}, {share:.0%}" for model, share in closed.items())
        return [f"{lines[0]} That is not distinguishable from noise, so the shares closed have no interval: {shares}."]
    for model in closed:
        share = estimate((men - audit.resampled(model)[:, 1]) / (men - women))
        lines.append(f"{model} closes {share.value:.0%} [{share.low:.0%}, {share.high:.0%}] of it.")
    return [" ".join(lines)]


def _method(study: Study) -> list[str]:
    roles, predictor = study.roles, study.recipe.predictor
    cards = {name: read_card(run_folder(study.out, LGAN, name) / MODEL_FOLDER) for name in CONDITIONS}
    missed = " and ".join(f"{card.results['validation']['score']:.2f} for {name}" for name, card in cards.items())
    return [
        f"The age-only and sex-only generators were trained on {len(roles.generators)} people, whom no predictor is "
        f"trained or scored on. Each seed trains on part of another {len(roles.pool)}, and is scored on the real scans "
        f"of one held-out fold in {study.recipe.folds} and of the {len(roles.test)} people of the test split. "
        "Intervals resample both people and seeds, and each person counts once.",
        f"The predictor is an SFCN with {', '.join(map(str, predictor.widths))} channels, on "
        f"{predictor.grid.spacing_mm:g} mm voxels, after {predictor.steps} steps of {predictor.batch_size} scans. "
        "Every method tops its groups up to one size: with counterfactuals, with random elastic warps of the same "
        "donors as a control, or else with repeats.",
        "The lesions are SIMULATED: dark patches inserted into white matter. Everyone is scored once with a low load "
        "and once with a high one.",
        f"On the validation split, LGAN misses this share of the cohort's trend: {missed}. "
        "Changing nothing scores 1, so near 1 it is only a baseline that repeats its donors.",
    ]


def _examples(study: Study) -> Figure:
    """The youngest of the predictors' people."""
    person, bank = min(study.roles.pool, key=lambda each: each.age), study.bank
    scans, age, sex = bank.scans(person), bank.ages[-1][-1], "M" if person.sex == "F" else "F"
    images = {f"real: {person.age:.0f} {person.sex}": scans[REAL][0], "simulated high load": scans[REAL][2]}
    for kind in (COUNTERSYNTH, LGAN, ELASTIC):
        images[f"{kind}\nage {age:.0f}"] = scans[bank.name(kind, {"age": age})][0]
        images[f"{kind}\nsex {sex}"] = scans[bank.name(kind, {"sex": sex})][0]
    planes = {title: upright_plane(image.float(), 2, int(0.6 * image.shape[2])) for title, image in images.items()}
    figure, real = Figure(figsize=(13, 4.6), layout="constrained"), next(iter(planes.values()))
    for (above, below), (title, plane) in zip(figure.subplots(2, len(planes)).T, planes.items(), strict=True):
        above.imshow(plane, cmap="gray", vmin=0, vmax=1.2)
        below.imshow(plane - real, cmap="RdBu_r", vmin=-0.4, vmax=0.4)
        above.set(title=title, xticks=[], yticks=[])
        below.set(xticks=[], yticks=[])
    figure.axes[len(planes)].set_ylabel("minus real, ±0.4")
    return figure
