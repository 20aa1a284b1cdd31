"""Everyday pictures and rasters: what reaches the network is what a viewer would show."""

import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pillow_heif
import pytest
import tifffile
from helpers import FILES, save_image, standardized
from PIL import Image

from ucvme import UserError, fit
from ucvme.datasets.images import ImageSource, decode_image
from ucvme.datasets.paths import files_in
from ucvme.datasets.source import InputSpec

RNG = np.random.default_rng(0)
PICTURE = RNG.integers(0, 256, (16, 16, 3), np.uint8)
BANDS = RNG.integers(0, 4096, (16, 16, 4), np.uint16)
PACKED = {"photometric": "minisblack", "planarconfig": "contig"}


def opened(items, size=16, training=None):
    source = ImageSource(items, size)
    source.use(source.learn_spec(np.array(training or range(len(items)))))
    return source


def read_all(source):
    return source.read(np.arange(len(source.items))).permute(0, 2, 3, 1).numpy()


def no_data(value):
    return [(42113, "s", 0, str(value), True)]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.tif", "RGBA"), ("a.webp", "RGBA")],
)
@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_shows_on_its_transparent_background(name, mode, ink, paper, tmp_path):
    drawn = PICTURE[..., :1] > 200
    layers = np.dstack([np.full_like(PICTURE, ink), 255 * drawn]).astype(np.uint8)
    Image.fromarray(layers).convert(mode).save(tmp_path / name, lossless=True)
    shown = read_all(opened([tmp_path / name]))[0]
    assert np.abs(shown - np.where(drawn, ink, paper)).max() <= 3


def test_half_transparent_deep_pixels_blend_with_white(tmp_path):
    save_image(tmp_path / "a.png", np.full((16, 16, 4), [0, 0, 0, 49151], np.uint16))
    np.testing.assert_allclose(decode_image(tmp_path / "a.png", 16).pixels, 0.25, atol=0.01)


def test_cmyk_palette_and_newer_formats(tmp_path):
    orange = Image.new("RGB", (16, 16), (255, 102, 0))
    pillow_heif.from_pillow(orange).save(tmp_path / "a.heic", quality=95)
    for name, mode in {
        "cmyk.jpg": "CMYK",
        "cmyk.tif": "CMYK",
        "palette.tif": "P",
        "palette.png": "P",
        "a.gif": "P",
        "a.avif": "RGB",
        "a.jfif": "RGB",
    }.items():
        orange.convert(mode).save(tmp_path / name)
    names = files_in(tmp_path, "image")
    assert len(names) == 8
    for name in names:
        pixels = decode_image(tmp_path / name, 16).pixels
        np.testing.assert_allclose(pixels, np.asarray(orange, float), atol=4, err_msg=name)


@pytest.mark.parametrize("compression", [None, "lzw", "zstd", "jpeg2000"])
def test_compressed_bands(compression, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS, compression=compression, **PACKED)
    np.testing.assert_allclose(decode_image(path, 16).pixels * 65535, BANDS, 1e-6)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(UserError, match="cut off"):
        decode_image(path, 16)


def test_compressed_bands_name_their_extra(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS, compression="lzw", **PACKED)
    code = "import sys, pathlib; sys.modules['imagecodecs'] = None;"  # before tifffile looks for it
    code += "from ucvme.datasets.images import decode_image as d; d(pathlib.Path(sys.argv[1]), 8)"
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert result.stderr.strip().endswith('pip install ".[tiff]"')


def test_a_fourth_band_that_is_marked_as_alpha_by_default_is_kept(tmp_path):
    infrared = np.dstack([PICTURE, PICTURE[::-1, :, 0]])
    mostly_water = infrared * np.uint8([1, 1, 1, 0])
    tiles = [infrared, infrared[::-1], mostly_water]
    for number, tile in enumerate(tiles):
        tifffile.imwrite(tmp_path / f"{number}.tif", tile)
    np.testing.assert_array_equal(read_all(opened(sorted(tmp_path.iterdir()))), tiles)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_deep_tiff_is_turned_as_its_tag_says(orientation, tmp_path):
    tag = [(274, "H", 1, orientation, True)]
    tifffile.imwrite(tmp_path / "deep.tif", PICTURE.astype(np.uint16) * 257, extratags=tag)
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(PICTURE).save(tmp_path / "a.png", exif=exif)
    deep, plain = (decode_image(tmp_path / name, 16).pixels for name in ("deep.tif", "a.png"))
    np.testing.assert_allclose(deep * 255, plain, atol=1e-3)


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("pillow_heif", "a.heic", "heic"), ("nibabel", "a.nii", "nifti"), ("pydicom", "IM1", "dicom")],
)
def test_a_missing_extra_is_one_line_with_its_command(module, name, extra, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(bytes(200))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf'^Cannot read .*{name}.*pip install "\.\[{extra}\]"$'):
        opened([tmp_path / name] * 3)


@pytest.mark.parametrize(
    ("dtype", "gap", "declared"),
    [
        ("f4", -9999, "-9999"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", np.nan, None),
        ("i2", -32768, "-32768"),
        ("u2", 0, "0"),
        ("u1", 255, "255"),
    ],
)
def test_missing_pixels_are_left_out(dtype, gap, declared, tmp_path):
    tiles = np.array([np.full((40, 40), level) for level in (50, 150, 100)], dtype)
    tiles[0, :15], tiles[1, 3, 3], tiles[2] = gap, gap, gap
    for number, tile in enumerate(tiles):
        tifffile.imwrite(tmp_path / f"{number}.tif", tile, extratags=declared and no_data(declared))
    source = opened(sorted(tmp_path.iterdir()))
    standard = standardized(source, 3).reshape(3, -1)
    np.testing.assert_allclose(standard, np.broadcast_to([[-1], [1], [0]], (3, 768)), atol=1e-3)


@pytest.mark.parametrize("shape", [(100, 100), (100, 12), (250, 250)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_shrinking_leaves_no_trace_of_stripes_too_fine_to_show(shape, dtype):
    for cycles in (14, 23, 37):  # 16 pixels can show 8
        wave = 128 + 100 * np.sin(2 * np.pi * cycles * np.arange(shape[0]) / shape[0])
        stripes = np.broadcast_to(wave[:, None], shape).astype(dtype)
        assert np.ptp(decode_image(stripes, 16).pixels[3:-3]) < 6


def disc(height, width):
    return cv2.circle(np.zeros((height, width), np.uint8), (width // 2, height // 2), 20, 255, -1)


def test_every_shape_is_stretched_alike():
    def elongation(picture):
        bright = picture[..., 0] > 200
        return bright.any(1).sum() / bright.any(0).sum()

    pictures = [disc(60, 90), disc(90, 90), disc(120, 60), disc(50, 150)]
    source = opened(pictures, 64, training=[0])
    np.testing.assert_allclose([elongation(p) for p in read_all(source)], 1.5, rtol=0.1)
    assert (
        read_all(source)[0, [0, 0, 32], [0, 32, 0]].max() == 0
    )  # the run's own shape is not padded


def test_an_angle_is_learned_from_pictures_of_many_shapes(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"path": [f"{n}.png" for n in range(160)], "y": rng.uniform(20, 70, 160)})
    for name, angle in table.itertuples(index=False):
        rows, columns = np.indices(rng.permutation([48, rng.integers(20, 49)]))
        across = rows * np.cos(np.radians(angle)) + columns * np.sin(np.radians(angle))
        save_image(tmp_path / name, (128 + 100 * np.sin(across / 2)).astype(np.uint8))
    model = fit(table[:120], root=tmp_path, target="y", steps=150, **FILES | {"size": 24})
    assert model.evaluate(table[120:], root=tmp_path)["r2"] > 0.85


def test_equal_pixels_have_equal_digests(tmp_path):
    grey = PICTURE[..., 0]
    Image.fromarray(grey).save(tmp_path / "a.png", compress_level=0)
    Image.fromarray(grey).convert("RGBA").save(tmp_path / "b.png")
    Image.fromarray(grey).convert("RGB").save(tmp_path / "c.bmp")
    tifffile.imwrite(tmp_path / "d.tif", grey.astype(np.uint16))
    nearly = grey.copy()
    nearly[0, 0] ^= 1
    digests = ImageSource([*tmp_path.iterdir(), grey, nearly, grey.reshape(8, 32)], 4).digests
    assert len(set(digests[:5])) == 1 and len(set(digests)) == 3


def test_arrays_are_read_like_files(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png")
    plain = opened([tmp_path / "a.png", PICTURE], 8)
    assert plain.spec.eight_bit and read_all(plain).dtype == np.uint8
    np.testing.assert_array_equal(*read_all(plain))
    others = opened([PICTURE, PICTURE / 255, PICTURE.astype(float), PICTURE.astype(int)], 16, [0])
    np.testing.assert_allclose(read_all(others), [PICTURE / 255] * 4, atol=1e-6)
    assert not opened([BANDS[..., 0]]).spec.eight_bit
    with pytest.raises(UserError, match=r"array 1 \(uint8 of shape \(768,\)"):
        opened([PICTURE, PICTURE.ravel()])


def test_a_spec_saved_without_a_decoding_gets_the_first_one(tmp_path):
    layers = RNG.integers(0, 256, (40, 24, 4), np.uint8)
    Image.fromarray(layers).save(tmp_path / "a.png")
    source = ImageSource([tmp_path / "a.png"], 16)
    source.use(spec := InputSpec("image", (3, 16, 16), [0.5] * 3, [0.2] * 3))
    stretched = cv2.resize(layers[..., :3], (16, 16), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(read_all(source)[0], stretched)
    assert source.learn_spec(np.array([0])).decoding == 1  # as when such a run is resumed
    source.use(replace(spec, decoding=2, white=255))
    assert read_all(source).mean() > stretched.mean() + 40
