import shutil

import numpy as np
import pytest

import napari_countersynth as cs
from countersynth_training.cli import main
from countersynth_training.cohorts.cache import Cohort
from napari_countersynth.imaging.checks import align_t1
from napari_countersynth.imaging.template import STANDARD_GRID
from toy_cohort import PEOPLE


def test_everyone_is_cached_or_named(cohort):
    assert [record.name for record in cohort.split("test")] == ["sub-07 ses-1", "sub-07 ses-2", "sub-08", "sub-09"]
    assert len(cohort.index.records) == len(PEOPLE) + 1
    problems = dict(cohort.index.problems)
    assert problems.keys() == {"sub-10", "sub-11"}
    assert "No T1-weighted brain" in problems["sub-10"]
    assert (cohort.folder / "alignments-001.png").stat().st_size > 50_000


def test_training_sees_what_the_plugin_sees(cohort, bids):
    cached = cohort.scan(cohort.split("val")[0]).aligned.view(STANDARD_GRID)
    direct = align_t1(cs.load(next(bids.glob("sub-06/*/anat/*")))).view(STANDARD_GRID)
    assert (cached - direct).abs().mean() < 1e-3


def test_a_cohort_without_region_maps_is_labelled_by_the_shipped_model(cohort):
    assert "model-labelled" in cohort.index.region_source
    names = [region.name for region in cohort.index.regions]
    young, *_, old = (dict(zip(names, record.volumes_ml, strict=True)) for record in cohort.split("train"))
    assert 10 < young["lateral ventricles"] < 35
    assert old["lateral ventricles"] > 1.7 * young["lateral ventricles"]
    assert 450 < young["white matter"] < 800


def test_a_cohorts_own_maps_are_pooled_over_sides(bids, head, tmp_path, capsys):
    scans, maps = tmp_path / "scans", tmp_path / "maps"
    scans.mkdir()
    shutil.copy(next(bids.glob("sub-01/*/anat/*")), scans / "a_T1w.nii")
    (scans / "people.csv").write_text("id,age,sex\na,30,F\n")
    labels = np.zeros(head.data.shape)
    labels[40:45, 50:55, 40:45], labels[45:50, 50:55, 40:45], labels[30:35, 50:55, 40:45] = 7, 8, 99
    cs.Scan(labels, head.affine).save(maps / "a_dseg.nii.gz")
    (maps / "dseg.tsv").write_text("index\tname\tgroup\n7\tThalamus_L\tthalamus\n8\tThalamus_R\tThalamus\n")
    command = ["prepare", str(scans), "--regions", str(maps), "--out", str(tmp_path / "out"), "--jobs", "1"]
    assert main(command) == 0
    index = Cohort(tmp_path / "out").index
    volumes = dict(zip((region.name for region in index.regions), index.records[0].volumes_ml, strict=True))
    assert (volumes["Thalamus"], volumes["unnamed"]) == pytest.approx((2.0, 1.0))
    assert main(command) == 1
    assert "exists" in capsys.readouterr().err
