"""What is evaluated: a bundle, run as a user would run it, or the identity."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from countersynth_training.cohorts.cache import CachedScan, Record
from countersynth_training.counterfactual.additive_mask import TRAINABLE_ARCHITECTURES, AdditiveMask
from napari_countersynth.counterfactual.subject import Subject
from napari_countersynth.counterfactual.warp import Warp
from napari_countersynth.fields.sampling import sample
from napari_countersynth.imaging.alignment import realign
from napari_countersynth.imaging.checks import AlignedHead
from napari_countersynth.imaging.normalisation import network_view
from napari_countersynth.imaging.scan import Scan
from napari_countersynth.imaging.template import STANDARD_GRID
from napari_countersynth.imaging.volume import Volume
from napari_countersynth.models.bundle import Model, bundle_folder, load_model
from napari_countersynth.models.conditions import Condition, Setting

IDENTITY = "identity"


@dataclass(frozen=True, eq=False)
class Outcome:
    view: Tensor
    """The counterfactual (1, X, Y, Z) on the standard grid, under the real scan's alignment."""
    warp: Warp | None = None
    head: AlignedHead | None = None

    @cached_property
    def as_new_scan(self) -> Tensor:
        """Aligned afresh. Alignment stretches a real old brain to fill the template, so it must do so here too."""
        if self.head is None:
            return self.view
        return network_view(self.head.head, realign(self.head.head, self.head.world_from_template), STANDARD_GRID)


Synthesiser = Callable[[Setting], Outcome]
"""Takes changes to a person's setting, and ignores those that the model cannot make."""


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    model: Model | None = None
    path: Path | None = None

    @classmethod
    def load(cls, source: str | Path) -> "Method":
        if source == IDENTITY:
            return cls(IDENTITY)
        model = load_model(source, TRAINABLE_ARCHITECTURES)
        return cls(model.card.name, model, bundle_folder(source))

    @property
    def conditions(self) -> Sequence[Condition]:
        return self.model.card.conditions if self.model else ()

    def extremes(self) -> list[Setting]:
        """Every combination of the ends of the model's sliders and toggles."""
        ends = [c.levels if c.kind == "categorical" else c.limits for c in self.conditions]
        return [
            dict(zip((c.name for c in self.conditions), values, strict=True)) for values in itertools.product(*ends)
        ]

    def synthesiser(self, record: Record, scan: CachedScan, device: torch.device) -> Synthesiser:
        own, real = record.setting(self.conditions), scan.aligned.view(STANDARD_GRID)

        def target(changes: Setting) -> Setting:
            return {name: changes.get(name, value) for name, value in own.items()}

        if self.model is None:
            return lambda changes: Outcome(real)
        if isinstance(self.model.generator, AdditiveMask):
            return lambda changes: Outcome(real + self._mask(scan, own, target(changes)))
        head = scan.aligned.head
        subject = Subject(
            Scan(head.voxels[0].numpy(), head.affine),
            model=self.model,
            device=device,
            aligned=scan.aligned,
            **own,
        )

        def warped(changes: Setting) -> Outcome:
            warp = subject.counterfactual(**target(changes)).warp
            if not warp.weights.any():
                return Outcome(real, warp)
            head = replace(scan.aligned, head=Volume(warp.render("image").cpu()[None], warp.source.affine))
            return Outcome(head.view(STANDARD_GRID), warp, head)

        return warped

    def _mask(self, scan: CachedScan, own: Setting, target: Setting) -> Tensor:
        assert self.model
        generator = self.model.generator
        change = generator(
            scan.aligned.view(generator.grid)[None],
            generator.encoded([own]),
            generator.encoded([target])[None],
        ).change
        return sample(change[0, 0], STANDARD_GRID.points(generator.grid.unit_from_template))
