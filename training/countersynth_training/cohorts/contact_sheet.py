"""Pages of aligned scans under the template's outline, worst match first."""

from matplotlib.figure import Figure
from tqdm import tqdm

from countersynth_training.cohorts.cache import Cohort
from countersynth_training.pictures import three_planes
from napari_countersynth.files import staged_file
from napari_countersynth.imaging.template import Grid, template_on

_GRID = Grid(shape=(60, 72, 60), spacing_mm=3)
_COLUMNS, _ROWS = 6, 10


def write_contact_sheets(cohort: Cohort) -> None:
    records = sorted(cohort.index.records, key=lambda record: record.match)
    brain = three_planes((template_on(_GRID).outside_mm < 0).float())
    for stale in cohort.folder.glob("alignments-[0-9][0-9][0-9].png"):
        stale.unlink()
    starts = range(0, len(records), _COLUMNS * _ROWS)
    for page, start in enumerate(tqdm(starts, "Drawing", unit="page", disable=None), start=1):
        shown = records[start : start + _COLUMNS * _ROWS]
        rows = -(-len(shown) // _COLUMNS)
        figure = Figure(figsize=(3 * _COLUMNS, 1.35 * rows), facecolor="black")
        figure.subplots_adjust(0, 0, 1, 1 - 0.2 / rows, wspace=0.03, hspace=0.2)
        for place, record in enumerate(shown, start=1):
            axes = figure.add_subplot(rows, _COLUMNS, place)
            axes.imshow(three_planes(cohort.scan(record).aligned.view(_GRID)[0]), cmap="gray", vmin=0, vmax=1.3)
            axes.contour(brain, [0.5], colors="orange", linewidths=0.5)
            axes.set_title(f"{record.name}  match {record.match:.2f}", color="white", size=9, pad=2, parse_math=False)
            axes.set_axis_off()
        with staged_file(cohort.folder / f"alignments-{page:03}.png", overwrite=True) as scratch:
            figure.savefig(scratch)
