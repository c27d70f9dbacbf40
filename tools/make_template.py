"""Rebuild the shipped alignment target from the ICBM152 2009a maps in the nilearn wheel."""

import nibabel as nib
import numpy as np
from nilearn import datasets
from scipy import ndimage

from napari_countersynth.imaging.template import TEMPLATE_PATH

t1_image = datasets.load_mni152_template(1)
t1 = t1_image.get_fdata()
grey = datasets.load_mni152_gm_template(1).get_fdata()
white = datasets.load_mni152_wm_template(1).get_fdata()
brain = ndimage.binary_fill_holes(t1 > 0.1)
# Padded, so that distances go on growing below the template's own field of view.
PAD = 16
t1, grey, white, brain = (np.pad(volume, PAD) for volume in (t1, grey, white, brain))
outside_mm = ndimage.distance_transform_edt(~brain) - ndimage.distance_transform_edt(brain)
maps = np.stack([t1 / np.median(t1[white > 0.9]), grey, white, outside_mm.clip(-30, 30)], axis=-1)
maps = ndimage.gaussian_filter(maps, (0.7, 0.7, 0.7, 0))[::2, ::2, ::2]
affine = t1_image.affine @ nib.affines.from_matvec(2 * np.eye(3), [-PAD] * 3)
image = nib.Nifti1Image(np.round(maps * 128).astype(np.int16), affine)
image.header.set_slope_inter(1 / 128, 0)
image.to_filename(TEMPLATE_PATH)
