"""How long before anything happens."""

from timing import Bench, process

# Both sides filter the installed packages, so that they do the same work.
_NAPARI = """
import importlib.metadata as metadata, os, sys
every = metadata.distributions
metadata.distributions = lambda **options: (each for each in every(**options) if each.name != sys.argv[1])
import napari, npe2
napari.Viewer()
assert ("napari-countersynth" in npe2.PluginManager.instance()) == (sys.argv[1] == "none")
os._exit(0)
"""


def run(bench: Bench) -> None:
    def compare(what: str, ours: tuple, peer: str, theirs: tuple) -> None:
        turns = [(process(*ours), process(*theirs)) for _ in range(5)]
        mine, its = (sorted(costs)[2] for costs in zip(*turns, strict=True))
        bench.row(what, mine, peer, its)

    for command in ("countersynth", "countersynth-train"):
        compare(f"`{command} --help`", (command, "--help"), "nibabel's `nib-ls --help`", ("nib-ls", "--help"))
    napari = ("python", "-c", _NAPARI)
    compare("napari's window", (*napari, "none"), "without the plugin", (*napari, "napari-countersynth"))
