"""A header that counts more frames than are shown: whole files work, and cut ones do not."""

import struct

import numpy as np
import pytest

from experiments.datasets.phantom import write_video
from ucvme import UserError
from ucvme.datasets.video import VideoSource
from ucvme.datasets.video_files import decode_video

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 32, 32), np.uint8)


def written(path, codec):
    write_video(path, FRAMES, 20, codec)
    return bytearray(path.read_bytes())


def test_an_mp4_trimmed_without_re_encoding(tmp_path):
    data = written(path := tmp_path / "a.mp4", "mp4v")
    duration = data.rindex(b"elst") + 12  # of the part that the edit list shows
    struct.pack_into(">I", data, duration, struct.unpack_from(">I", data, duration)[0] // 2)
    path.write_bytes(data)
    frames, fps, _ = decode_video(path, 16)
    assert len(frames) == 20 and fps == pytest.approx(20)


def test_a_matroska_file_that_lasts_longer_than_its_picture(tmp_path):
    data = written(path := tmp_path / "a.mkv", "MJPG")
    struct.pack_into(">d", data, data.index(b"\x44\x89\x88") + 3, 5000)  # the duration, in ms
    path.write_bytes(data)
    assert len(decode_video(path, 16)[0]) == 40


def test_an_avi_that_counts_frames_which_it_dropped(tmp_path):
    data = written(path := tmp_path / "a.avi", "MJPG")
    struct.pack_into("<I", data, data.index(b"strh") + 40, 43)
    path.write_bytes(data)
    assert len(decode_video(path, 16)[0]) == 40


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", "MJPG"), ("a.mkv", "MJPG"), ("a.wmv", "WMV2")]
)
@pytest.mark.parametrize("filler", [b"", b"\0"])
def test_a_cut_off_file_is_refused(name, codec, filler, tmp_path):
    data = written(path := tmp_path / name, codec)
    kept = len(data) * 17 // 20
    path.write_bytes(data[:kept] + filler * (len(data) - kept))
    with pytest.raises(UserError, match="cut off"):
        decode_video(path, 16)


def test_a_video_of_another_shape_is_padded(tmp_path):
    write_video(square := tmp_path / "square.avi", np.full((4, 32, 32), 50, np.uint8), 20)
    write_video(wide := tmp_path / "wide.avi", np.full((4, 32, 64), 200, np.uint8), 20)
    source = VideoSource([square, wide], 16, 4, 1)
    source.use(source.learn_spec(np.array([0])))
    column = source.read(np.array([1]))[0, 0, 0, :, 8]
    np.testing.assert_allclose(column, [50] * 4 + [200] * 8 + [50] * 4, atol=3)


def test_an_mp4_that_ends_inside_a_box_is_refused(tmp_path):
    data = written(path := tmp_path / "a.mp4", "mp4v")
    path.write_bytes(data + struct.pack(">I4s", 5000, b"mdat") + bytes(range(100)))
    with pytest.raises(UserError, match="cut off"):
        decode_video(path, 16)
