"""The `countersynth` command. Heavy imports wait until a subcommand runs."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from napari_countersynth.commands import run_command
from napari_countersynth.errors import InputError


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(_parser(), arguments)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "countersynth",
        description="See a brain MRI at another age, sex or contrast. Research software, not a medical device.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    view = commands.add_parser("view", help="explore a scan in napari")
    view.add_argument("scan", nargs="?", type=Path, help="a T1 as NIfTI or MGZ (default: the sample brain)")
    view.set_defaults(run=_view)

    generate = commands.add_parser("generate", help="write a counterfactual and its maps")
    generate.add_argument("scan", type=Path, help="a T1 as NIfTI or MGZ")
    generate.set_defaults(run=_generate)

    for command in (view, generate):
        command.add_argument("--age", help="the person's age at the scan, in years from 18 to 90")
        command.add_argument("--sex", metavar="F|M", help="the person's sex")
        command.add_argument("--own", **_pairs("the person's value of a model's other condition"))
        command.add_argument("--model", type=Path, help="a model bundle (default: the shipped one)")
        command.add_argument("--device", help="cuda, cuda:N, mps or cpu (default: the first that is available)")
    generate.add_argument("--to-age", help="the age to show (default: unchanged)")
    generate.add_argument("--to-sex", metavar="F|M", help="the sex to show (default: unchanged)")
    generate.add_argument("--to", **_pairs("the value to show of a model's other condition"))
    generate.add_argument("--out", type=Path, required=True, help="the folder to write")
    generate.add_argument("--overwrite", action="store_true", help="replace earlier results in that folder")
    view.add_argument("--overwrite", action="store_true", help="let Export replace earlier results without asking")

    translate = commands.add_parser("translate", help="write a synthetic scan of another contrast")
    translate.add_argument("scan", type=Path, help="a scan, with or without its skull")
    translate.add_argument("--from", dest="source", default="T1", metavar="CONTRAST", help="its contrast (default: T1)")
    translate.add_argument("--to", dest="target", required=True, metavar="CONTRAST", help="such as FLAIR, T2 or T1")
    translate.add_argument("--out", type=Path, required=True, help="the .nii or .nii.gz file to write")
    translate.add_argument("--uncertainty", type=Path, metavar="FILE", help="also write the expected error")
    translate.add_argument("--real", type=Path, metavar="SCAN", help="print scores against this real scan")
    translate.add_argument("--error", type=Path, metavar="FILE", help="with --real, also write synthetic minus real")
    translate.add_argument("--any-contrast", action="store_true", help="do not check that the scan is of that contrast")
    translate.add_argument("--model", type=Path, help="a bundle (default: the first installed one that fits)")
    translate.add_argument("--device", help="cuda, cuda:N, mps or cpu (default: the first that is available)")
    translate.add_argument("--overwrite", action="store_true", help="replace earlier results")
    translate.set_defaults(run=_translate)
    return parser


def _pairs(purpose: str) -> dict:
    def pair(text: str) -> tuple[str, str]:
        name, value = text.split("=", 1)
        return name, value

    return {"type": pair, "action": "append", "default": [], "metavar": "NAME=VALUE", "help": purpose}


def _generate(options: argparse.Namespace) -> None:
    from napari_countersynth.counterfactual.export import FILES
    from napari_countersynth.counterfactual.subject import Subject
    from napari_countersynth.files import check_writable
    from napari_countersynth.imaging.reading import load
    from napari_countersynth.models.bundle import load_model
    from napari_countersynth.models.conditions import own_setting, target_setting

    model = load_model(options.model)
    own = own_setting(model.card.conditions, {"age": options.age, "sex": options.sex, **dict(options.own)})
    target = target_setting(
        model.card.conditions, own, {"age": options.to_age, "sex": options.to_sex, **dict(options.to)}
    )
    check_writable(options.out, FILES, overwrite=options.overwrite, inputs=[options.scan])
    result = Subject(load(options.scan), model=model, device=options.device, **own).counterfactual(**target)
    result.save(options.out, overwrite=options.overwrite)
    if result.extrapolated:
        print(
            f"Note: the {' and '.join(result.extrapolated)} goes beyond the model's training data.",
            file=sys.stderr,
        )
    print(f"Wrote the synthetic counterfactual ({result.description}) to {options.out}")


def _translate(options: argparse.Namespace) -> None:
    from napari_countersynth.translation.export import translate_file

    translation, scores = translate_file(
        options.scan,
        options.source,
        options.target,
        options.out,
        uncertainty=options.uncertainty,
        real=options.real,
        error=options.error,
        model=options.model,
        device=options.device,
        check_contrast=not options.any_contrast,
        overwrite=options.overwrite,
    )
    print(f"Wrote the synthetic {translation.image.description} to {options.out}. It can hide or invent a lesion.")
    if scores:
        print(f"Against the real {translation.target}, in the brain: {scores}")


def _view(options: argparse.Namespace) -> None:
    # torch comes first: on Windows, loading Qt before it is reported to break its DLLs.
    from napari_countersynth.devices import choose_device
    from napari_countersynth.imaging.reading import load
    from napari_countersynth.imaging.sample import SAMPLE_SETTING, load_sample
    from napari_countersynth.models.bundle import load_model
    from napari_countersynth.models.conditions import checked_values

    model, device = load_model(options.model), choose_device(options.device)
    scan = load(options.scan) if options.scan else load_sample()
    given = checked_values(model.card.conditions, {"age": options.age, "sex": options.sex, **dict(options.own)})
    own = given if options.scan else SAMPLE_SETTING | given
    _require_display()

    import napari

    from napari_countersynth.viewer.widget import dock

    viewer = napari.Viewer(title="CounterSynth")
    # napari's default size leaves little canvas between two docks.
    *_, width, height = viewer.window.geometry()
    viewer.window.resize(max(width, 1366), max(height, 768))
    widget = dock(viewer)
    widget.overwrite = options.overwrite
    widget.offer(scan, own, model, device)
    napari.run()


def _require_display() -> None:
    """Without one, Qt aborts the process with a message about its plugins."""
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        raise InputError("There is no display to open napari on. `countersynth generate` needs none.")
