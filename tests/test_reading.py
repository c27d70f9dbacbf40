import gzip
import struct

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_countersynth as cs
from napari_countersynth.imaging.orientation import Reorientation, affine_from_axes
from scans import ORIENTATIONS, counting_scan, rigid, stored_as, world_points

DATA = np.arange(6000, dtype=np.int16).reshape(10, 20, 30)
AFFINE = rigid((10, -5, 20), (30, -40, 50)) @ np.diag([-1, 2, 3, 1])


def nifti(data=DATA, affine=AFFINE, sform=1, qform=1, kind=nib.Nifti1Image, **header):
    image = kind(data, affine, **header)
    image.set_sform(affine, sform)
    image.set_qform(affine, qform)
    return image


def in_metres():
    image = nifti(affine=np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    return image


def scaled():
    image = nifti((DATA * 2 - 8).astype(np.int16))
    image.header.set_slope_inter(0.5, 4)
    return image


def with_stale_qform():
    image = nifti()
    image.set_qform(np.diag([-1, 2, 3, 1]), 1)
    return image


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("plain.nii", nifti),
        ("LOUD.NII.GZ", nifti),
        ("naïve name.nii.gz", nifti),
        ("qform.nii", lambda: nifti(sform=0)),
        ("sform.nii", lambda: nifti(qform=0)),
        ("stale.nii", with_stale_qform),
        ("two.nii", lambda: nifti(kind=nib.Nifti2Image)),
        ("pair.hdr", lambda: nifti(kind=nib.Nifti1Pair)),
        ("big.nii", lambda: nifti(header=nib.Nifti1Header(endianness=">"))),
        ("trailing.nii", lambda: nifti(DATA[..., None])),
        ("metres.nii", in_metres),
        ("scaled.nii", scaled),
        ("freesurfer.mgz", lambda: nib.MGHImage(DATA, AFFINE)),
    ],
)
def test_ordinary_files_read_alike(tmp_path, name, make):
    make().to_filename(tmp_path / name)
    scan = cs.load(tmp_path / name)
    assert scan.data.dtype == np.float32
    np.testing.assert_array_equal(scan.data, DATA)
    np.testing.assert_allclose(scan.affine, AFFINE, atol=1e-3)


def test_odd_but_sound_files_read_alike(tmp_path):
    def changed(**fields):
        contents = nifti().to_bytes()
        header = nib.Nifti1Header(contents[:348])
        for name, value in fields.items():
            header[name] = value
        return header.binaryblock + contents[348:]

    nifti(kind=nib.Nifti1Pair).to_filename(tmp_path / "[1].hdr")
    (tmp_path / "[1].img").rename(tmp_path / "[1].Img")
    (tmp_path / "Mixed.Nii.Gz").write_bytes(gzip.compress(nifti().to_bytes()))
    (tmp_path / "no offset.nii").write_bytes(changed(vox_offset=0))
    (tmp_path / "rounded quaternion.nii").write_bytes(changed(quatern_b=1.001))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(cs.load(path).data, DATA)
        np.testing.assert_allclose(cs.load(path).affine, AFFINE, atol=1e-3)


def mirrored_qform():
    image = nifti()
    image.set_qform(AFFINE @ np.diag([-1, 1, 1, 1]), 1)
    return image.to_bytes()


def huge():
    header = nifti().header
    header.set_data_shape((2000, 2000, 2000))
    return header.binaryblock + bytes(4)


def unoriented_mgh():
    contents = nib.MGHImage(DATA, AFFINE).to_bytes()
    return contents[:28] + struct.pack(">h", 0) + contents[30:]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("empty.nii", lambda: b"", "cannot be read"),
        ("text.nii.gz", lambda: b"not a scan" * 99, "cannot be read"),
        ("text.mgz", lambda: gzip.compress(b"not a scan" * 99), "cannot be read"),
        ("short.nii", lambda: nifti().to_bytes()[:2000], "cut short"),
        ("short.nii.gz", lambda: gzip.compress(nifti().to_bytes())[:2000], "cut short"),
        ("empty.mgz", lambda: b"", "no MGH header"),
        ("lone.hdr", lambda: nifti().to_bytes(), "img file that belongs to it is missing"),
        ("photo.png", lambda: b"x", "not a NIfTI or MGZ"),
        ("flat.nii", lambda: nifti(DATA[..., :1]).to_bytes(), "not 3D"),
        ("series.nii", lambda: nifti(np.stack([DATA] * 2, -1)).to_bytes(), "series"),
        ("complex.nii", lambda: nifti(DATA.astype(np.complex64)).to_bytes(), "complex"),
        ("nowhere.nii", lambda: nifti(sform=0, qform=0).to_bytes(), "no orientation"),
        ("nowhere.mgh", unoriented_mgh, "no orientation"),
        ("mirrored.nii", mirrored_qform, "left and right"),
        ("huge.nii", huge, "too large"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents())
    with pytest.raises(cs.InputError, match=cause) as refusal:
        cs.load(tmp_path / name)
    assert name in str(refusal.value)


def test_nan_reads_as_background():
    data = DATA.astype(float)
    data[0, 0, 1] = np.nan
    assert cs.Scan(data, AFFINE).data[0, 0, :3].tolist() == [0, 0, 2]


def test_saving_keeps_geometry_and_drops_header_text(tmp_path):
    image = nifti(sform=4)
    image.header["descrip"] = image.header["aux_file"] = b"PATIENT"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"PATIENT"))
    image.to_filename(tmp_path / "in.nii")
    cs.load(tmp_path / "in.nii").save(tmp_path / "out.nii")
    saved = nib.load(tmp_path / "out.nii")
    assert b"PATIENT" not in (tmp_path / "out.nii").read_bytes()
    assert saved.header["sform_code"] == 4
    np.testing.assert_allclose(saved.get_qform(), AFFINE, atol=1e-4)


def test_saving_overwrites_only_when_asked_and_never_the_input(tmp_path):
    counting_scan().save(tmp_path / "scan.nii")
    with pytest.raises(cs.InputError, match="exists"):
        counting_scan().save(tmp_path / "scan.nii")
    counting_scan().save(tmp_path / "scan.nii", overwrite=True)
    with pytest.raises(cs.InputError, match="is the input"):
        cs.load(tmp_path / "scan.nii").save(tmp_path / "scan.nii", overwrite=True)


@given(st.sampled_from(ORIENTATIONS), st.sampled_from(ORIENTATIONS))
def test_reorienting_keeps_each_voxel_in_its_place_and_can_be_undone(first, second):
    scan = stored_as(counting_scan(), first)
    turned = stored_as(scan, second)
    assert "".join(nib.aff2axcodes(turned.affine)) == second
    np.testing.assert_allclose(world_points(turned) @ [600, 15, 1 / 3], turned.data, atol=1e-6)
    np.testing.assert_array_equal(Reorientation(scan.affine, scan.data.shape, second).undo(turned.data), scan.data)


@given(st.sampled_from(ORIENTATIONS))
def test_stated_axes_become_that_affine(codes):
    affine = affine_from_axes(codes.lower(), (1, 2, 3))
    assert "".join(nib.aff2axcodes(affine)) == codes
    assert nib.affines.voxel_sizes(affine).tolist() == [1, 2, 3]
