"""NIfTI: one slice as a still; one slice over time, or a stack of slices, as frames."""

from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from ucvme.datasets.pixels import Frames
from ucvme.datasets.source import check_decoded_bytes, check_frame_size, check_length
from ucvme.errors import UserError, import_extra

SECONDS = {"sec": 1, "msec": 1e-3, "usec": 1e-6}


def open_nifti(path: Path) -> Frames:
    """Reads the header alone, until a frame is asked for."""
    nibabel = import_extra("nibabel", "nifti")
    image = nibabel.load(path)
    shape = (*(*image.shape, 1, 1, 1)[:4], prod(image.shape[4:]))  # three of space, time, bands
    across = min((2, 1, 0), key=lambda axis: shape[axis] > 1)  # an axis one voxel thick, if any
    if shape[across] > 1 and shape[3] > 1:
        raise UserError(f"{shape[2]} slices at each of {shape[3]} times; save one slice a file")
    count, dtype = shape[across] * shape[3], image.get_data_dtype()
    world, signs = np.nan_to_num(nibabel.io_orientation(image.affine)).T
    columns, rows = sorted({0, 1, 2} - {across}, key=lambda axis: world[axis])
    check_length(count)
    check_frame_size(shape[columns], shape[rows])
    check_decoded_bytes(prod(shape) * dtype.itemsize)
    slope, intercept = image.dataobj.slope, image.dataobj.inter

    def frames() -> Iterator[np.ndarray]:
        voxels = np.asarray(image.dataobj.get_unscaled())
        if dtype.names:
            voxels = structured_to_unstructured(voxels)[..., :3]
        voxels = voxels.reshape(*shape[:4], -1)
        # As DICOM shows a slice: towards the patient's left, back and feet.
        voxels = np.flip(voxels, [axis for axis in (rows, columns) if signs[axis] > 0])
        for stack in voxels.transpose(across, 3, rows, columns, 4):
            for frame in stack:
                yield frame if plain else frame * float(slope) + float(intercept)

    plain = bool(dtype.names) or (dtype == np.uint8 and (slope, intercept) == (1, 0))
    step = float(image.header["pixdim"][4]) * SECONDS.get(image.header.get_xyzt_units()[1], 0)
    return Frames(frames(), 255 if plain else None, count, 1 / step if step and shape[3] > 1 else 0)
