"""What both command lines share: a refusal is one line and a non-zero exit, with no traceback."""

import argparse
import sys
from collections.abc import Sequence

from napari_countersynth.errors import InputError


def run_command(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Call the `run` default of the chosen subcommand."""
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (InputError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(
            f"{parser.prog}: {error}. The viewer needs the 'qt' extra, and training 'train' or 'federated'.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
