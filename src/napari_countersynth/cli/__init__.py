"""The `countersynth` command. Heavy imports wait until a subcommand runs."""

from collections.abc import Sequence

from napari_countersynth.cli.arguments import parser
from napari_countersynth.commands import run_command


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(parser(), arguments)
