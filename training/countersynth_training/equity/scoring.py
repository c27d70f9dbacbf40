"""Each subgroup's scores, as measured and under resampling.

Resampling is by the Bayesian bootstrap over people, which never leaves a small subgroup empty. Confusion matrices
also get Jeffreys's prior, so that five right out of five does not come with an interval of no width.
"""

import warnings

import numpy as np
from scipy import sparse, stats
from sklearn import metrics

from countersynth_training.equity.predictions import Predictions
from countersynth_training.evaluation.statistics import Estimate

ACCURACY, PRECISION, RECALL, MAE = "balanced accuracy", "precision", "recall", "MAE"
_RESAMPLES, _CHUNK = 2000, 100


def estimate(values: np.ndarray) -> Estimate:
    """The first of `values` is as measured, and the rest are its resamples."""
    value, draws = float(values[0]), values[1:][np.isfinite(values[1:])]
    if np.isnan(value) or not len(draws):
        return Estimate(value, np.nan, np.nan)
    low, high = np.quantile(draws, [0.025, 0.975]).tolist()
    return Estimate(value, min(low, value), max(high, value))


def subgroup_scores(table: Predictions, model: str) -> dict[str, np.ndarray]:
    """By metric, (1 + resamples, subgroups), NaN where undefined. Models share resamples, so differences are paired."""
    predicted, count, weights = table.models[model], len(table.group_names), _row_weights(table)
    rows = (table.groups == group for group in range(count))
    measured = [_measured(table, table.truth[its], predicted[its], weights[its]) for its in rows]
    resampled = _resampled_classes(table, model) if table.classes else _resampled_errors(table, predicted)
    scores = {name: np.vstack([[each[name] for each in measured], draws]) for name, draws in resampled.items()}
    return {name: np.where(np.isnan(values[0]), np.nan, values) for name, values in scores.items()}


def _measured(table: Predictions, truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    if not table.classes:
        return {MAE: metrics.mean_absolute_error(truth, predicted, sample_weight=weights)}
    labels = list(range(len(table.classes))) if table.positive is None else [table.positive]
    precision, recall, *_ = metrics.precision_recall_fscore_support(
        truth, predicted, labels=labels, average="macro", sample_weight=weights, zero_division=np.nan
    )
    # It warns of subgroups that lack a class, which the audit names itself.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        accuracy = metrics.balanced_accuracy_score(truth, predicted, sample_weight=weights)
    return {ACCURACY: accuracy, PRECISION: precision, RECALL: recall}


def _row_weights(table: Predictions) -> np.ndarray:
    return np.ones(len(table.people)) if table.runs is None else 1 / np.bincount(table.people)[table.people]


def _resampled_sums(table: Predictions, cells: np.ndarray, count: int, values: np.ndarray | float) -> np.ndarray:
    """(resamples, count): the weighted sum of `values` over each cell's rows.

    scikit-learn would take a call for each resample, subgroup and metric, which is minutes for one report.
    """
    rng, rows = np.random.default_rng(0), len(cells)
    summing = sparse.csr_array((_row_weights(table) * values, (np.arange(rows), cells)), shape=(rows, count))

    def draw() -> np.ndarray:
        weights = rng.exponential(size=(_CHUNK, table.people.max() + 1))[:, table.people]
        if table.runs is not None:
            runs = table.runs.max() + 1
            weights *= runs * rng.dirichlet(np.ones(runs), _CHUNK)[:, table.runs]
        return weights

    return np.concatenate([draw() @ summing for _ in range(_RESAMPLES // _CHUNK)])


def _resampled_errors(table: Predictions, predicted: np.ndarray) -> dict[str, np.ndarray]:
    count = len(table.group_names)
    errors, sizes = (_resampled_sums(table, table.groups, count, x) for x in (np.abs(predicted - table.truth), 1.0))
    people = np.array([len(np.unique(table.people[table.groups == group])) for group in range(count)])
    # In a small group the bootstrap is too sure of itself, so its spread is widened to Student's. One person has none.
    widening = stats.t.ppf(0.975, people - 1) / stats.norm.ppf(0.975) * np.sqrt((people + 1) / (people - 1).clip(1))
    means = errors / sizes
    return {MAE: (means.mean(0) + (means - means.mean(0)) * widening).clip(0)}


def _prior(table: Predictions, model: str) -> np.ndarray:
    """(resamples, subgroups, true, predicted): half a person who is classed rightly, and half a one who is not.

    The other models get right the half whom the base gets wrong, and the reverse. That is Jeffreys's prior for paired
    outcomes, without which one corrected prediction would be a gain in every resample.
    """
    rng, classes = np.random.default_rng(1), len(table.classes)
    shape = (_RESAMPLES, len(table.group_names), classes)
    halves = rng.gamma(0.5, size=(2, *shape)) * _person_weights(table)
    right, wrong = halves if model == next(iter(table.models)) else halves[::-1]
    mistakes = wrong[..., None] * rng.dirichlet(np.full(classes - 1, 0.5 / (classes - 1)), shape)
    prior, diagonal = np.empty((*shape, classes)), np.eye(classes, dtype=bool)
    prior[..., diagonal], prior[..., ~diagonal] = right, mistakes.reshape(*shape[:2], -1)
    return prior


def _person_weights(table: Predictions) -> np.ndarray:
    """(subgroups, true class): how many rows a person counts for, so that repeated rows do not drown the prior."""
    shape = (len(table.group_names), len(table.classes))
    cells = np.ravel_multi_index((table.groups, table.truth), shape)
    weights = sparse.csr_array((_row_weights(table), (table.people, cells)), (table.people.max() + 1, np.prod(shape)))
    return (weights.power(2).sum(0) / weights.sum(0).clip(1)).clip(1).reshape(shape)


def _resampled_classes(table: Predictions, model: str) -> dict[str, np.ndarray]:
    predicted, classes = table.models[model], len(table.classes)
    shape = (len(table.group_names), classes, classes)
    cells = np.ravel_multi_index((table.groups, table.truth, predicted), shape)
    counts = _resampled_sums(table, cells, int(np.prod(shape)), 1.0).reshape(-1, *shape)
    is_true, is_predicted = counts[0].sum(2) > 0, counts[0].sum(1) > 0
    counts += _prior(table, model)
    right = counts.diagonal(axis1=2, axis2=3)
    reported = np.ones(classes, dtype=bool) if table.positive is None else np.arange(classes) == table.positive

    def mean(values: np.ndarray, where: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return (values * where).sum(-1) / where.sum(-1)

    return {
        ACCURACY: mean(right / counts.sum(3), is_true),
        PRECISION: mean(right / counts.sum(2), is_predicted & reported),
        RECALL: mean(right / counts.sum(3), is_true & reported),
    }
