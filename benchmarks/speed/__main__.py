"""Time every feature beside its peer, with peak memory, and print the tables. Keep the machine otherwise idle.

xvfb-run -s "-screen 0 1366x768x24" python benchmarks/speed [SECTION ...] [--cohort T1S --pairs PAIRS]
"""

import argparse
import multiprocessing
import platform
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from inputs import write_cohort, write_head
from timing import Bench, print_table

from napari_countersynth.devices import choose_device
from napari_countersynth.imaging.sample import SAMPLE_PATH

BY_VOXEL_SIZE = ("reading", "generating", "translating", "augmenting", "viewing", "reviewing")
SECTIONS = ("starting", *BY_VOXEL_SIZE, "cohorts", "trainers")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)} (default: all that have their data)")
    parser.add_argument("--scan", type=Path, default=SAMPLE_PATH, help="a T1 head, which is resampled to each size")
    parser.add_argument("--mm", type=float, nargs="+", default=[2, 1, 0.5], help="the voxel sizes")
    parser.add_argument("--cohort", type=Path, help="a folder of T1 heads with a table, for cohorts and trainers")
    parser.add_argument("--people", type=int, nargs="+", default=[10, 100], help="the cohorts' sizes")
    parser.add_argument("--pairs", type=Path, help="a BIDS folder of stripped T1, T2 and FLAIR scans, for trainers")
    parser.add_argument("--device")
    options = parser.parse_args()
    lacking = {"cohorts": not options.cohort, "trainers": not (options.cohort and options.pairs)}
    sections = options.sections or [name for name in SECTIONS if not lacking.get(name)]
    if wrong := [name for name in sections if name not in SECTIONS or lacking.get(name)]:
        parser.error(f"{', '.join(wrong)}: no such section, or its --cohort or --pairs is missing")
    device = choose_device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type}"
    print(f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}")

    with tempfile.TemporaryDirectory() as shared:

        def inputs(section: str) -> dict[str, Path]:
            if section in BY_VOXEL_SIZE:
                return {f"{mm:g} mm": write_head(options.scan, mm, Path(shared)) for mm in options.mm}
            sizes = {"cohorts": options.people, "trainers": options.people[:1]}.get(section, [])
            cohorts = {f"{size} people": write_cohort(options.cohort, size, Path(shared)) for size in sizes}
            return cohorts or {"": options.scan}

        for section in sections:
            columns = {}
            for title, source in inputs(section).items():
                # A process of its own, so that no column inherits another's memory or caches.
                fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                with tempfile.TemporaryDirectory() as scratch, fresh:
                    bench = Bench(source, Path(scratch), device, options.pairs)
                    columns[title] = fresh.submit(bench.run, section).result()
            print_table(section, columns)


if __name__ == "__main__":
    main()
