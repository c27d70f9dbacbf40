"""Opening clinics' formats, and writing reports and sweeps, beside their peers on the same files.

python benchmarks/handing_on.py [--scan FILE AGE SEX] [--repeats N]

dcm2niix is timed too if it is on the PATH.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib
import nibabel as nib
import numpy as np
import SimpleITK as sitk
import torch
from imageio_ffmpeg import get_ffmpeg_exe
from matplotlib import animation, pyplot
from nilearn import plotting
from timing import median_ms, row, start_table

import napari_countersynth as cs
from napari_countersynth.imaging.sample import SAMPLE_PATH

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from dicoms import write_series


def compare(what: str, ours, peers: dict, repeats: int) -> None:
    def timed(work) -> float:
        return median_ms(lambda _: work(), range(repeats + 1))

    mine, theirs = timed(ours), {name: timed(work) for name, work in peers.items()}
    row(what, f"{mine:.0f} ms", "; ".join(f"{name} {ms:.0f} ms ({ms / mine:.1f}×)" for name, ms in theirs.items()))


def itk_voxels(source) -> np.ndarray:
    return sitk.GetArrayFromImage(sitk.ReadImage(source, sitk.sitkFloat32))


def readers(scan: cs.Scan, folder: Path, repeats: int) -> None:
    write_series(folder / "classic", scan)
    (enhanced,) = write_series(folder / "enhanced", scan, enhanced=True)
    peers = {
        "classic": {"SimpleITK": lambda: itk_voxels(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(folder / "classic"))},
        "enhanced": {"SimpleITK": lambda: itk_voxels(enhanced)},
    }

    def converted(kind: str) -> np.ndarray:
        command = ["dcm2niix", "-z", "n", "-b", "n", "-w", "1", "-f", kind, "-o", folder, folder / kind]
        subprocess.run(command, check=True, capture_output=True)
        return nib.load(folder / f"{kind}.nii", mmap=False).get_fdata(dtype=np.float32)

    for kind, others in peers.items():
        if shutil.which("dcm2niix"):
            others["dcm2niix and nibabel"] = lambda kind=kind: converted(kind)
        compare(f"open {kind} DICOM", lambda kind=kind: cs.load(folder / kind), others, repeats)
    image = sitk.GetImageFromArray(scan.data.T.astype(np.int16))
    for name, path in (("NRRD", folder / "scan.nrrd"), ("MetaImage", folder / "scan.mha")):
        sitk.WriteImage(image, path, useCompression=True)
        peer = {"SimpleITK": lambda path=path: itk_voxels(path)}
        compare(f"open compressed {name}", lambda path=path: cs.load(path), peer, repeats)


def pictures(subject: cs.Subject, folder: Path, repeats: int) -> None:
    """The peers only draw. They are handed maps that are computed already, and measure and check nothing."""
    older, scan = subject.counterfactual(75), subject.scan
    maps = (older.difference, np.linalg.norm(older.displacement, axis=-1), older.jacobian)
    original, aged, *overlays = (scan.nifti(data, "") for data in (scan.data, older.image, *maps))
    centre = subject.aligned.world_from_template[:3, 3].tolist()

    def nilearn_rows() -> None:
        for image in (original, aged, original):
            plotting.plot_anat(image, cut_coords=centre, output_file=folder / "row.png")
        for overlay in overlays:
            plotting.plot_stat_map(overlay, aged, cut_coords=centre, output_file=folder / "row.png")

    compare(
        "report, with its table and checks",
        lambda: cs.write_report(subject.counterfactual(75), folder / "report.html", overwrite=True),
        {"nilearn's six rows of pictures": nilearn_rows},
        repeats,
    )
    planes = [older.image.take(older.image.shape[axis] // 2, axis) for axis in range(3)]

    def matplotlib_movie() -> None:
        figure, axes = pyplot.subplots(1, 3, figsize=(12.48, 5.44))
        images = [each.imshow(plane, "gray") for each, plane in zip(axes, planes, strict=True)]

        def draw(age: int) -> None:
            figure.suptitle(f"SYNTHETIC {age}")
            for image, plane in zip(images, planes, strict=True):
                image.set_data(plane)

        animation.FuncAnimation(figure, draw, range(18, 91)).save(folder / "peer.mp4", fps=12)
        pyplot.close(figure)

    def movie() -> None:
        cs.write_movie(subject, folder / "sweep.mp4", overwrite=True)

    compare("movie of 73 ages, with their warps", movie, {"matplotlib": matplotlib_movie}, repeats)
    compare("strip", lambda: cs.write_strip(subject, folder / "strip.png", overwrite=True), {}, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scan", nargs=3, default=[SAMPLE_PATH, 28, "M"], metavar=("FILE", "AGE", "SEX"))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    matplotlib.use("agg")
    matplotlib.rcParams["animation.ffmpeg_path"] = get_ffmpeg_exe()
    path, age, sex = options.scan
    scan = cs.load(path)
    start_table(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        readers(scan, Path(folder), options.repeats)
        pictures(cs.Subject(scan, age, sex, device="cpu"), Path(folder), options.repeats)


if __name__ == "__main__":
    main()
