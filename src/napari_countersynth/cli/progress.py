"""Progress bars for the command line."""

from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from napari_countersynth.progress import Progress


@contextmanager
def cases_bar(total: int) -> Iterator[Progress]:
    with tqdm(total=total, unit="scan") as bar:

        def progress(fraction: float, step: str) -> None:
            bar.update(round(fraction * total) - bar.n)
            bar.set_postfix_str(step)

        yield progress


@contextmanager
def steps_bar(first_step: str) -> Iterator[Progress]:
    """For one scan. It shows only on a terminal, and is gone at the end."""
    layout = "{desc} |{bar}| {elapsed}"
    with tqdm(desc=first_step, total=1, bar_format=layout, leave=False, disable=None) as bar:

        def progress(fraction: float, step: str) -> None:
            bar.n = fraction
            bar.set_description_str(step)

        yield progress
