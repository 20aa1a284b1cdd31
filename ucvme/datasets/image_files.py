"""Pictures as a viewer shows them, and rasters with all their bands."""

import io
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image, ImageOps, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from ucvme.datasets.dicom import open_dicom
from ucvme.datasets.formats import format_of
from ucvme.datasets.nifti import open_nifti
from ucvme.datasets.pixels import Frames, white_in, white_of
from ucvme.datasets.source import check_decoded_bytes, check_frame_size
from ucvme.errors import MissingExtra, UserError, import_extra

OPENCV_FORMATS = ("JPEG", "MPO", "PNG", "PPM", "JPEG2000")  # Pillow cuts deep colour to 8 bits
GDAL_NODATA, ORIENTATION = 42113, 274
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # failures are reported below


def opencv_pixels(data: bytes) -> np.ndarray:
    # imdecode refuses a cut-off JPEG, which imread would pad with grey. These flags keep the
    # bit depth, apply EXIF rotation and drop alpha.
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if pixels is None:
        raise UserError("cut off or not an image")
    return pixels[..., None] if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def flatten(colours: np.ndarray, opacity: np.ndarray, premultiplied: bool = False) -> np.ndarray:
    """On white, or on black if the drawing is white and would vanish. `opacity` is in 0..1."""
    if opacity.min() == 1:
        return colours
    white = white_of(colours.dtype)
    ink = colours if premultiplied else colours * opacity
    vanishes = opacity.any() and (white * opacity - ink).max() < 0.02 * white * opacity.max()
    shown = ink + (0 if vanishes else white) * (1 - opacity)
    return (shown.round().clip(0, white) if white > 1 else shown).astype(colours.dtype)


def _picture(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    check_frame_size(*image.size)
    if image.format in OPENCV_FORMATS and image.mode != "CMYK":
        colours = opencv_pixels(data)
    else:
        ImageOps.exif_transpose(image, in_place=True)
        grey = image.mode in ("1", "L", "LA")
        colours = np.atleast_3d(np.asarray(image.convert("LA" if grey else "RGBA")))[..., :-1]
    if not image.has_transparency_data:
        return colours
    alpha = ImageOps.exif_transpose(image).convert("RGBA").getchannel("A")
    return flatten(colours, np.asarray(alpha, np.float32)[..., None] / 255)


def _looks_like_alpha(band: np.ndarray) -> bool:
    """Writers mark the last of four bands as alpha by default, even if it is near infrared."""
    white = white_of(band.dtype)
    uniform = white == 255 and band.min() == band.max()
    return bool(uniform or np.isin(band, (0, white)).mean() > 0.5)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return np.flip(pixels, ((), (1,), (0, 1), (0,))[(orientation - 1) % 4])


def _without_no_data(pixels: np.ndarray, declared: str, is_colour: bool) -> np.ndarray:
    value = float(declared.replace(",", "."))
    # The extremes of float32 are often declared with too few digits to match exactly.
    rounding = 1e-5 if abs(value) > 1e30 else 1e-7 if pixels.dtype.kind == "f" else 0
    missing = np.isclose(pixels, np.float64(value), rounding, 0)
    if is_colour:  # pure red has no green, and is not missing
        missing = missing.all(2, keepdims=True)
    return np.where(missing, np.float32("nan"), pixels) if missing.any() else pixels


def _all_bands(tiff: tifffile.TiffFile, bands: int) -> np.ndarray:
    series, page = tiff.series[0], tiff.pages.first
    try:
        stored = series.asarray()
    except (ValueError, ImportError, NotImplementedError, AttributeError) as error:
        if "imagecodecs" in str(error) and not find_spec("imagecodecs"):
            raise MissingExtra.of("imagecodecs", "tiff") from None
        raise
    if series.axes == "QYX" and page.samplesperpixel == 1 and page.imagewidth < bands:
        return stored  # [height, width, bands], saved as a stack of pages
    pixels = np.moveaxis(stored, [series.axes.index(axis) for axis in "YX"], [0, 1])
    return _upright(pixels.reshape(*pixels.shape[:2], -1), page.tags.valueof(ORIENTATION, 1))


def _tiff(tiff: tifffile.TiffFile, data: bytes, wanted_bands: int | None) -> Frames:
    series, page = tiff.series[0], tiff.pages.first
    check_frame_size(page.imagewidth, page.imagelength)
    check_decoded_bytes(series.nbytes)
    for stored in filter(None, series.pages):  # tifffile would pad a cut-off strip with zeros
        ends = np.add(stored.dataoffsets, stored.databytecounts)
        if page.compression != COMPRESSION.NONE and (ends > len(data)).any():
            raise UserError("cut off")
    bands = series.size // (page.imagewidth * page.imagelength)
    no_data = page.tags.valueof(GDAL_NODATA)
    is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and page.bitspersample == 8
    is_grey = page.photometric <= PHOTOMETRIC.MINISBLACK and page.bitspersample <= 8
    plain = (is_colour and bands == 3) or (is_grey and bands == 1)
    coded = page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB)
    unsigned = page.sampleformat == 1
    if bands == page.samplesperpixel and (coded or (plain and unsigned and no_data is None)):
        return Frames.still(_picture(data))  # Pillow needs no extra for any of their compressions
    pixels = _all_bands(tiff, bands)
    stored_type, white = pixels.dtype, white_of(pixels.dtype)
    if bands in (2, 4) and any(page.extrasamples):
        alpha = pixels[..., -1:]
        if wanted_bands != bands if wanted_bands else _looks_like_alpha(alpha):
            premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples
            pixels = flatten(pixels[..., :-1], alpha.astype(np.float32) / white, premultiplied)
    if no_data is not None:
        pixels = _without_no_data(pixels, no_data, is_colour and pixels.shape[2] == 3)
    if page.photometric == PHOTOMETRIC.MINISWHITE and unsigned and bands == 1:
        pixels = 2**page.bitspersample - 1 - pixels
    return Frames(iter([pixels]), white_in(pixels, stored_type))


def open_image(path: Path, wanted_bands: int | None = None) -> Frames:
    """`wanted_bands` settles whether a TIFF's last band is alpha."""
    match file_format := format_of(path):
        case "dicom":
            return open_dicom(path)
        case "nifti":
            return open_nifti(path)
        case "heic":
            import_extra("pillow_heif", "heic").register_heif_opener()
    data = path.read_bytes()
    try:
        tiff = tifffile.TiffFile(io.BytesIO(data))
    except tifffile.TiffFileError:
        pass  # any other picture, whatever its suffix says
    else:
        with tiff:
            return _tiff(tiff, data, wanted_bands)
    try:
        frames = Frames.still(_picture(data))
    except UnidentifiedImageError:
        if file_format is not None:
            raise
        import_extra("pydicom", "dicom")  # only pydicom can tell that it is not DICOM
        raise UserError(f"{path.suffix or 'this'} is not a format that ucvme reads") from None
    if file_format == "gif":
        frames.count = getattr(Image.open(io.BytesIO(data)), "n_frames", 1)
    return frames
