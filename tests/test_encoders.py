"""timm's families, with random weights, and the real default encoders."""

from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import FILES, assert_exported, flags, pixels_of, write_images
from safetensors.torch import save_file

from ucvme import UserError, fit, load
from ucvme.models.build import Backbone
from ucvme.models.images import CLIP, timm_encoder
from ucvme.recipes.presets import RESNET
from ucvme.recipes.resolve import Facts, resolve

QUICK = ["resnet10t", "test_vit", "test_convnext", "test_efficientnet", "test_byobnet"]
DEAR = [
    "vit_pe_core_tiny_patch16_384",
    "vit_relpos_small_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "eva02_tiny_patch14_224",
    "gmlp_ti16_224",
]


def trained(encoder, table, out):
    settings = FILES | {"encoder": encoder, "pretrained": False, "size": 64, "batch": 4}
    frame = pd.read_csv(table)[30:46]
    frame = frame.assign(path=f"{table.parent}/" + frame.path)
    return fit(frame, target="y", steps=2, unlabeled_batch=2, out=out, **settings), frame


@pytest.mark.parametrize("encoder", QUICK + [pytest.param(n, marks=pytest.mark.slow) for n in DEAR])
def test_a_family_trains_saves_and_loads(encoder, tables, tmp_path):
    model, frame = trained(encoder, tables["image"], tmp_path)
    expected = model.predict(frame)
    assert expected.prediction.nunique() > 1
    pd.testing.assert_frame_equal(load(tmp_path).predict(frame), expected)


@pytest.mark.slow
def test_a_model_that_is_one_stage_exports(tables, tmp_path):
    model, frame = trained("test_convnext", tables["image"], tmp_path)
    model.export(path := tmp_path / "model.onnx")
    assert_exported(path, {"input": pixels_of(model, frame.path)}, model.predict(frame))


@pytest.mark.parametrize("encoder", ["inception_v3", "halonet26t", "hf-hub:someone/model"])
def test_an_encoder_that_cannot_serve_is_refused_by_name(encoder, tables, tmp_path, refusal):
    settings = flags("image", encoder=encoder, pretrained=False)
    assert encoder in refusal("fit", tables["image"], "--out", tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoder", ["resnet10t", "resnet32ts", "resnetv2_18"])
def test_the_preset_leaves_some_of_any_resnet_to_train(encoder):
    config = resolve({"encoder": encoder}, Facts("image", 100)).config
    backbone = Backbone(config, (3, 64, 64), load_pretrained=False)
    assert any(weight.requires_grad for weight in backbone.encoder().parameters())


def test_a_download_is_announced_and_then_the_hub_is_left_alone(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    published, downloads = timm.create_model("resnet10t").state_dict(), []

    def download(repository, **_):
        downloads.append(caplog.text)
        folder = tmp_path / f"models--{repository.replace('/', '--')}"
        for part in ("refs", "snapshots/abc"):
            (folder / part).mkdir(parents=True)
        (folder / "refs/main").write_text("abc")
        save_file(published, folder / "snapshots/abc/model.safetensors")
        return dict(published)

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", download)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda _: Mock(size=22e6))
    for _ in range(2):
        stages, _ = timm_encoder("resnet10t", 3, 32, pretrained=True, weights=None)
        assert stages[-1][0].conv1.weight.equal(published["layer4.0.conv1.weight"])
    assert downloads == [caplog.text] and "22 MB" in caplog.text


@pytest.fixture
def online(monkeypatch):
    """Skips where the default encoders can be neither found nor fetched."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    for name in (RESNET, CLIP):
        try:
            Backbone(resolve({"encoder": name}, Facts("image", 100)).config, (3, 32, 32))
        except UserError as error:
            pytest.skip(str(error))


@pytest.mark.slow
def test_the_real_resnet_sees_pixels_as_its_makers_scaled_them(online):
    config = resolve({"encoder": RESNET}, Facts("image", 100)).config
    backbone = Backbone(config, (3, 64, 64), pixels=([0.3] * 3, [0.1] * 3))
    pixels, theirs = torch.rand(2, 3, 64, 64), timm.create_model(RESNET, True, num_classes=0)
    mean, deviation = (
        torch.tensor(theirs.pretrained_cfg[k])[:, None, None] for k in ("mean", "std")
    )
    ours = backbone.encoder().eval()(backbone.trunk((pixels - 0.3) / 0.1))
    torch.testing.assert_close(ours, theirs.eval()((pixels - mean) / deviation), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_each_real_default_encoder_reads_brightness_and_reloads(online, tmp_path):
    frame = pd.DataFrame(write_images(tmp_path, 30))
    model = fit(frame[:24], root=tmp_path, target="y", effort="quick", out=tmp_path / "run")
    errors = [member["mae"] for member in model.record.result["members"]]
    assert len(errors) > 1 and max(errors) < 20  # a guess gives 40
    expected = model.predict(frame[24:], tmp_path).prediction
    np.testing.assert_array_equal(
        load(tmp_path / "run").predict(frame[24:], tmp_path).prediction, expected
    )
