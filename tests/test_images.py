import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
import timm
import torch
from helpers import FILES, flags, huge_png, record, save_image
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from ucvme import UserError, fit, load
from ucvme.datasets.augment import augment
from ucvme.datasets.digits import write_turned_digits
from ucvme.datasets.images import decode_image

PICTURE = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)


def test_colour_order_alpha_grey_and_exif(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # show turned clockwise
    Image.fromarray(PICTURE).save(tmp_path / "plain é.png")
    Image.fromarray(PICTURE).save(tmp_path / "plain.tif", compression="tiff_lzw")
    Image.fromarray(PICTURE).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(PICTURE).convert("RGBA").save(tmp_path / "alpha.tif")
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / "turned.png", exif=exif)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(decode_image(path, 16)[0], PICTURE, path.name)
    Image.fromarray(PICTURE[..., 0]).save(tmp_path / "grey.png")
    np.testing.assert_array_equal(decode_image(tmp_path / "grey.png", 16)[0], PICTURE[..., :1])


def test_deep_and_multiband_pixels_keep_their_values(tmp_path):
    bands = np.random.default_rng(0).integers(0, 4096, (16, 16, 13), np.uint16)
    save_image(tmp_path / "deep.png", bands[..., 0])
    tifffile.imwrite(tmp_path / "float.tif", bands[..., 0].astype(np.float32) - 1000)
    tifffile.imwrite(
        tmp_path / "packed.tif", bands, photometric="minisblack", planarconfig="contig"
    )
    tifffile.imwrite(tmp_path / "pages.tif", bands.transpose(2, 0, 1))
    tifffile.imwrite(tmp_path / "plain.tif", bands)
    np.testing.assert_allclose(
        decode_image(tmp_path / "deep.png", 16)[0] * 65535, bands[..., :1], 1e-6
    )
    np.testing.assert_array_equal(
        decode_image(tmp_path / "float.tif", 16)[0], bands[..., :1] - 1000.0
    )
    for name in ("packed.tif", "pages.tif", "plain.tif"):
        np.testing.assert_allclose(decode_image(tmp_path / name, 16)[0] * 65535, bands, 1e-6)


def test_a_label_in_the_last_of_thirteen_bands_is_learned(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"path": [f"{i}.tif" for i in range(80)], "y": rng.uniform(500, 3000, 80)})
    for path, y in table.itertuples(index=False):
        bands = rng.integers(0, 200, (13, 20, 20), np.uint16)
        bands[-1] += int(y)
        tifffile.imwrite(tmp_path / path, bands)
    model = fit(table[:60], root=tmp_path, target="y", steps=80, **FILES)
    assert model.evaluate(table[60:], root=tmp_path)["r2"] > 0.7


def test_one_error_lists_every_bad_file(tmp_path, refusal):
    save_image(tmp_path / "good.jpg", np.tile(PICTURE, (8, 8, 1)))
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:4000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "huge.png").write_bytes(huge_png(50_000))
    names = ["good.jpg", "cut.jpg", "empty.png", "huge.png", "gone.png"]
    pd.DataFrame({"path": names, "y": range(5)}).to_csv(tmp_path / "t.csv", index=False)
    message = refusal("fit", tmp_path / "t.csv", "--out", tmp_path / "run", *flags("image"))
    for part in (
        "4 of 5",
        "cut.jpg (cut off",
        "empty.png (empty",
        "limit on pixels",
        "gone.png (missing",
    ):
        assert part in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("inference", ["fast", "sampled"])
def test_a_prediction_does_not_depend_on_its_batch(inference, tables):
    model = fit(tables["image"], target="y", steps=5, inference=inference, **FILES)
    frame, root = pd.read_csv(tables["image"]), tables["image"].parent
    whole = model.predict(frame, root)
    for part in (frame[::-1], frame[7:8]):
        pd.testing.assert_frame_equal(model.predict(part, root), whole.loc[part.index], rtol=1e-4)


def test_folders_as_input(tables, tmp_path, ucvme):
    folder = tmp_path / "new scans"
    (folder / "sub").mkdir(parents=True)
    for name in ("b é.PNG", "a.png", ".hidden.png", "notes.txt"):
        shutil.copy(tables["image"].parent / "50.png", folder / name)
    ucvme("fit", tables["image"], "--unlabeled", folder, "--out", tmp_path / "run", *flags("image"))
    assert record(tmp_path / "run")["rows"]["unlabeled"] == 22
    printed = ucvme("predict", tmp_path / "run", folder, "--out", tmp_path / "p.csv")
    assert list(pd.read_csv(tmp_path / "p.csv").path) == ["a.png", "b é.PNG"]
    assert "Passed over 3" in printed.err
    windows = load(tmp_path / "run").predict(pd.DataFrame({"path": ["new scans\\a.png"]}), tmp_path)
    assert windows.prediction[0] == pytest.approx(pd.read_csv(tmp_path / "p.csv").prediction[0])


def test_a_twin_of_a_training_image_is_reported(tables, caplog):
    frame = pd.read_csv(tables["image"]).assign(split="train")
    frame.loc[60] = ["3.png", 1.0, "test"]
    fit(frame, root=tables["image"].parent, target="y", steps=1, **FILES)
    assert "1 test rows have a duplicate among the training rows, such as 3.png" in caplog.text


def test_default_augmentation_leaves_the_label_alone(tables, tmp_path):
    settings = {"encoder": "small_cnn", "steps": 1, "precision": "float32"}
    angle = fit(write_turned_digits(tmp_path), target="angle", **settings).record.config
    assert "flip" not in angle.augment and "rotate" not in angle.strong_augment
    brightness = fit(tables["image"], target="y", **settings).record.config
    assert "color" not in brightness.strong_augment and "flip" in brightness.augment


@pytest.mark.parametrize(("bands", "frozen"), [(3, 1), (6, 0)])
def test_a_pretrained_resnets_first_stage_is_frozen_only_for_colour(bands, frozen, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        pixels = rng.integers(255, size=(16, 16, bands), dtype=np.uint8)
        tifffile.imwrite(tmp_path / f"{number}.tif", pixels, photometric="rgb")
    frame = pd.DataFrame({"path": [f"{n}.tif" for n in range(12)], "y": range(12)})
    save_file(timm.create_model("resnet18").state_dict(), weights := tmp_path / "w.safetensors")
    settings = {"encoder": "resnet18", "weights": str(weights), "size": 16, "steps": 1}
    method = fit(frame, root=tmp_path, target="y", **settings).predictor.method
    assert len(method.trunk) == frozen
    assert all(parameter.requires_grad for parameter in method.networks.parameters())
    assert method.networks[0].heads[0].weight.abs().max() < 0.2 / 512**0.5


def test_zoomed_and_turned_pictures_stay_about_as_sharp():
    torch.manual_seed(0)
    stripes = torch.sin(torch.arange(64) * torch.pi / 2 + 0.4).expand(100, 1, 64, 64)
    middle = augment(stripes, {"zoom": 0.08, "rotate": 0.06})[..., 16:48, 16:48]
    assert 0.94 < middle.std() / stripes.std() < 1.06


def test_shift_is_padding_and_cropping_and_a_clips_frames_move_together():
    torch.manual_seed(0)
    picture = torch.randn(3, 20, 20)
    padded = nn.functional.pad(picture, (2, 2, 2, 2))
    crops = torch.stack([padded[:, y : y + 20, x : x + 20] for y in range(5) for x in range(5)])
    crops = torch.cat([crops, crops.flip(-1)])
    moved = augment(picture.expand(600, -1, -1, -1), {"shift": 0.1, "flip": 0.5})
    distances = (moved[:, None] - crops).abs().amax((2, 3, 4))
    assert distances.amin(1).max() < 1e-4 and distances.argmin(1).unique().numel() == 50

    strengths = dict.fromkeys(("flip", "shift", "zoom", "rotate", "color", "erase"), 0.3)
    clips = augment(picture[None, :, None].repeat(4, 1, 5, 1, 1), strengths)
    assert clips.std(2).max() < 1e-5 < clips.std(0).mean()


def test_the_users_own_encoder(tables, tmp_path):
    encoder = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    before = encoder[0].weight.clone()
    fit(
        tables["image"],
        target="y",
        steps=150,
        lr=0.02,
        out=tmp_path,
        **FILES | {"encoder": encoder},
    )
    assert encoder[0].weight.equal(before)
    assert load(tmp_path, encoder=encoder).evaluate(tables["image"])["r2"] > 0.8
    with pytest.raises(UserError, match="your own encoder"):
        load(tmp_path)
