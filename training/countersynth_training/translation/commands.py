"""The `countersynth-train` subcommands for translation. Heavy imports wait until one runs."""

import argparse
import shlex
from pathlib import Path


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    train = commands.add_parser("translation", help="train a translator across simulated hospitals, or resume its run")
    train.add_argument("data", nargs="+", type=Path, help="a folder of scans to split into sites, or one for each site")
    train.add_argument("--recipe", default="paired", help="a built-in recipe (default: paired), or a TOML file")
    train.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the recipe; repeatable")
    train.add_argument("--epsilon", type=float, help="train privately, with this budget at each site")
    train.add_argument("--delta", type=float, default=1e-5, help="the budget's δ (default: 1e-5)")
    train.set_defaults(run=_train)
    for command in (train,):
        command.add_argument("--table", type=Path, help="CSV, TSV or Excel table of people (default: participants.tsv)")
        command.add_argument("--device", help="cuda, cuda:N or cpu (default: CUDA if there is one)")
        command.add_argument("--out", type=Path, required=True, help="the folder to write")
        command.add_argument("--overwrite", action="store_true", help="replace earlier results")


def _train(options: argparse.Namespace) -> None:
    from countersynth_training.federated.privacy import Budget
    from countersynth_training.federated.simulation import simulate
    from countersynth_training.translation.recipe import read_recipe

    # Cards are passed around, so the command names no folder of the user's.
    words = ["countersynth-train", "translation", "DATA", "--recipe", Path(options.recipe).name, "--out", "RUN"]
    words += [word for value in options.set for word in ("--set", value)]
    words += [] if options.epsilon is None else ["--epsilon", f"{options.epsilon:g}", "--delta", f"{options.delta:g}"]
    bundle = simulate(
        options.data,
        read_recipe(options.recipe, options.set),
        options.out,
        table=options.table,
        budget=None if options.epsilon is None else Budget(epsilon=options.epsilon, delta=options.delta),
        device=options.device,
        overwrite=options.overwrite,
        command=shlex.join(words),
    )
    print(f"The model is in {bundle}")
