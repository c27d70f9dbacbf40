"""The card of a freshly trained model."""

from collections.abc import Sequence

from countersynth_training.cohorts.cache import Cohort, Record
from countersynth_training.counterfactual.checkpoint import RunState
from napari_countersynth.models.bundle import Card
from napari_countersynth.models.conditions import Continuous


def training_card(cohort: Cohort, records: Sequence[Record], state: RunState, command: str) -> Card:
    recipe = state.recipe
    people = len({record.person for record in records})
    summary = f"{len(records)} T1 scans of {people} people from '{cohort.index.name}'."
    if recipe.anatomy:
        summary += f" Regions: {cohort.index.region_source}."
    return Card(
        name=recipe.name,
        architecture=recipe.architecture,
        grid=recipe.grid,
        conditions=list(recipe.conditions),
        training_data=f"{summary} {recipe.training_data}".strip(),
        training_scans=sorted(record.fingerprint for record in records),
        credits=list(recipe.credits),
        command=command,
        recipe=recipe.model_dump(
            mode="json", exclude={"name", "architecture", "grid", "conditions", "training_data", "credits"}
        ),
        results={"validation": {"step": state.best_step, "score": state.best_score}},
        limits=_limits(state),
    )


def _limits(state: RunState) -> list[str]:
    limits = [
        "Research software, not a medical device.",
        "It shows how a population differs between settings, and is no forecast for a person.",
        "It only moves tissue: it makes no new lesion, and does not change tissue's signal.",
    ]
    for condition in state.recipe.conditions:
        if condition.name == "sex":
            limits.append("The sex toggle changes shape, not head size.")
        if isinstance(condition, Continuous) and condition.trained_range:
            low, high = condition.trained_range
            limits.append(
                f"It saw {condition.name} {low:g} to {high:g} {condition.unit}".strip() + ", and extrapolates beyond."
            )
    return limits
