"""NIfTI: one slice as a still; the moments of a loop, or else a stack of slices, as frames."""

from collections.abc import Iterator
from itertools import batched
from math import ceil, prod
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from ucvme.datasets.pixels import Frames
from ucvme.datasets.source import check_decoded_bytes, check_frame_size, check_length
from ucvme.errors import import_extra

SECONDS = {"sec": 1, "msec": 1e-3, "usec": 1e-6}


def _side_by_side(slices: np.ndarray) -> np.ndarray:
    """[slices, height, width, bands] as one picture, in a square grid."""
    side = ceil(len(slices) ** 0.5)
    tiles = [*slices, *[np.zeros_like(slices[0])] * (side**2 - len(slices))]
    return np.vstack([np.hstack(row) for row in batched(tiles, side)])


def open_nifti(path: Path) -> Frames:
    """Reads the header alone, until a frame is asked for."""
    nibabel = import_extra("nibabel", "nifti")
    image = nibabel.load(path)
    shape = (*(*image.shape, 1, 1, 1)[:4], prod(image.shape[4:]))  # three of space, time, bands
    across = min((2, 1, 0), key=lambda axis: shape[axis] > 1)  # an axis one voxel thick, if any
    count, dtype = shape[3] if shape[3] > 1 else shape[across], image.get_data_dtype()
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
        voxels = np.flip(voxels, tuple(axis for axis in (rows, columns) if signs[axis] > 0))
        moments = voxels.transpose(3, across, rows, columns, 4)
        for frame in map(_side_by_side, moments) if shape[3] > 1 else moments[0]:
            yield frame if plain else frame * float(slope) + float(intercept)

    plain = bool(dtype.names) or (dtype == np.uint8 and (slope, intercept) == (1, 0))
    step = float(image.header["pixdim"][4]) * SECONDS.get(image.header.get_xyzt_units()[1], 0)
    return Frames(frames(), 255 if plain else None, count, 1 / step if step and shape[3] > 1 else 0)
