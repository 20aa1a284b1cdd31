"""DICOM and NIfTI: equal values reach the network as equal numbers, however they are stored."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
from helpers import FILES, save_image, standardized
from pydicom import Dataset, uid

from ucvme import UserError, fit, load
from ucvme.datasets.images import ImageSource, decode_image
from ucvme.datasets.paths import files_in, kind_of
from ucvme.datasets.source import InputSpec
from ucvme.datasets.video import VideoSource
from ucvme.datasets.video_files import decode_video

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
LOOP = np.random.default_rng(0).integers(-900, 1500, (4, 32, 32))
OFFSET = {"RescaleSlope": 1, "RescaleIntercept": -1024}


def dataset(**tags):
    (made := Dataset()).update(tags)
    return made


def write_dicom(path, stored, dtype="u2", shade="MONOCHROME2", bits=None, syntax=None, **tags):
    file = dataset(SOPClassUID=uid.SecondaryCaptureImageStorage, SOPInstanceUID=uid.generate_uid())
    file.set_pixel_data(stored.astype(dtype), shade, bits or 8 * np.dtype(dtype).itemsize)
    file.update(tags)
    if syntax and syntax.is_compressed:
        file.compress(syntax)
    elif syntax:
        file.file_meta.TransferSyntaxUID = syntax
    file.save_as(path, enforce_file_format=True)
    return path


def write_nifti(path, voxels, axes=(-1, -1, 1), slope=1, milliseconds=0):
    image = nibabel.Nifti1Image(voxels, np.diag([*axes, 1]))
    image.header.set_slope_inter(slope, 0)
    image.header.set_xyzt_units("mm", "msec")
    image.header["pixdim"][4] = milliseconds
    image.to_filename(path)
    return path


def encodings(folder, values):
    shared = dataset(PixelValueTransformationSequence=[dataset(**OFFSET)])
    raised = values + 1024
    return [
        write_dicom(folder / "signed.dcm", values, "i2"),
        write_dicom(folder / "offset.dcm", raised, bits=12, **OFFSET),
        write_dicom(folder / "IM_1", 2 * raised, RescaleSlope=0.5, RescaleIntercept=-1024),
        write_dicom(folder / "1.2.840.5", 4095 - raised, "u2", "MONOCHROME1", 12, **OFFSET),
        write_dicom(folder / "inverse.dcm", -1 - values, "i2", "MONOCHROME1"),
        write_dicom(folder / "enhanced.dcm", raised, SharedFunctionalGroupsSequence=[shared]),
        write_dicom(folder / "rle.dcm", values, "i2", syntax=uid.RLELossless),
        write_dicom(folder / "j2k.dcm", values, "i2", syntax=uid.JPEG2000Lossless),
        write_dicom(folder / "zip.dcm", values, "i2", syntax=uid.DeflatedExplicitVRLittleEndian),
        write_nifti(folder / "a.nii.gz", values.T.astype("f4")),
        write_nifti(folder / "mirrored.nii", (2 * values.T[::-1]).astype("i2"), (1, -1, 1), 0.5),
    ]


@pytest.mark.parametrize("kind", ["image", "video"])
def test_every_encoding_gives_the_same_values(kind, tmp_path):
    values = LOOP if kind == "video" else LOOP[0]
    paths = encodings(tmp_path, values)
    assert {kind_of([path]) for path in paths} == {kind}
    source = VideoSource(paths, 32, 4, 1) if kind == "video" else ImageSource(paths, 32)
    source.use(source.learn_spec(np.array([0])))
    for path, pixels in zip(paths, source.read(np.arange(len(paths))).numpy(), strict=True):
        np.testing.assert_array_equal(pixels, [values] * 3, path.name)
    assert len(set(source.digests)) == 1 and not source.spec.eight_bit


def test_a_modality_lookup_table_is_applied(tmp_path):
    table = dataset(LUTDescriptor=[256, 0, 16])
    table.add_new("LUTData", "US", [n * n for n in range(256)])
    path = write_dicom(tmp_path / "a.dcm", LOOP[0] % 256, "u1", ModalityLUTSequence=[table])
    np.testing.assert_array_equal(decode_image(path, 32).pixels[..., 0], (LOOP[0] % 256) ** 2)


@pytest.mark.parametrize("trained_on", range(3))
def test_depth_does_not_change_a_value(trained_on, tmp_path):
    values = LOOP[0] % 256
    save_image(png := tmp_path / "a.png", values.astype(np.uint8))
    paths = [png, *(write_dicom(tmp_path / f"{t}.dcm", values, t) for t in ("u1", "u2"))]
    source = ImageSource(paths, 32)
    source.use(source.learn_spec(np.array([trained_on])))
    standard = standardized(source, 3)[..., 0]
    np.testing.assert_allclose(standard, [(values - values.mean()) / values.std()] * 3, atol=1e-4)


def test_scanners_own_files():
    plain = decode_image(SAMPLES / "MR_small.dcm", 64).pixels
    for name in ("jpeg_ls_lossless", "jp2klossless", "bigendian"):
        np.testing.assert_array_equal(decode_image(SAMPLES / f"MR_small_{name}.dcm", 64)[0], plain)
    assert decode_image(SAMPLES / "CT_small.dcm", 128).pixels.min() == -896
    assert decode_image(SAMPLES / "JPGExtended.dcm", 64).pixels.std() > 5
    palette = decode_image(SAMPLES / "examples_palette.dcm", 64).pixels
    assert palette.dtype == np.uint8 and np.ptp(palette, axis=2).max() > 20
    with pytest.raises(UserError, match="cut off"):
        decode_image(SAMPLES / "MR_truncated.dcm", 64)


def test_a_run_on_stills_keeps_its_units_and_notices_lost_rescaling(tmp_path, caplog):
    levels = np.linspace(-60, 60, 40).round()
    noise = LOOP[0] % 5
    names = [write_dicom(tmp_path / f"IM{y}", noise + y + 1024, **OFFSET).name for y in levels]
    table = pd.DataFrame({"file": names, "y": levels})
    fit(table, root=tmp_path, input="file", target="y", steps=80, out=tmp_path / "run", **FILES)
    new = [write_dicom(tmp_path / f"new{y}.dcm", noise + y, "i2").name for y in (-40, 40)]
    model = load(tmp_path / "run")
    predicted = model.predict(pd.DataFrame({"file": new}), tmp_path).prediction
    np.testing.assert_allclose(predicted, [-40, 40], atol=15)
    assert "slope" not in caplog.text
    write_dicom(tmp_path / "bare.dcm", noise + 1024)
    model.predict(pd.DataFrame({"file": ["bare.dcm"]}), tmp_path)
    assert "slope and intercept" in caplog.text and "bare.dcm" in caplog.text


def test_a_scanners_folder_is_sorted_into_stills_and_loops(tmp_path):
    still, loop = write_dicom(tmp_path / "IM1", LOOP[0]), write_dicom(tmp_path / "IM2", LOOP)
    shutil.copy(SAMPLES / "dicomdirtests/DICOMDIR", tmp_path)
    (tmp_path / "README").write_text("notes")
    assert files_in(tmp_path, "image") == ["IM1"] and files_in(tmp_path, "video") == ["IM2"]
    assert kind_of([tmp_path / "a.png", still, loop]) == "image"
    with pytest.raises(UserError, match="a video of 4 frames"):
        decode_image(loop, 16)


def test_a_nifti_loop_has_its_frame_rate_and_all_its_slices(tmp_path):
    voxels = LOOP.T[:, :, None].astype("i2")
    frames, fps, _ = decode_video(write_nifti(tmp_path / "a.nii", voxels, milliseconds=40), 32)
    assert fps == pytest.approx(25) and (frames[..., 0] == LOOP).all()
    stack = write_nifti(tmp_path / "b.nii", voxels + np.int16([[0], [10], [20]]))
    grid = np.block([[LOOP, LOOP + 10], [LOOP + 20, 0 * LOOP]])
    np.testing.assert_array_equal(decode_video(stack, 64)[0][..., 0], grid)


def test_a_spec_saved_without_a_decoding_gets_eight_bits(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", LOOP + 1024, bits=12, **OFFSET)
    source = VideoSource([path], 32, 4, 1)
    source.use(InputSpec("video", (3, 4, 32, 32), [0.5] * 3, [0.2] * 3))
    expected = ((LOOP + 1024) * 255 / 4095).round()
    np.testing.assert_array_equal(source.read(np.array([0]))[0, 0], expected)
