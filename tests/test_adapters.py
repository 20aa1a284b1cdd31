"""Low-rank adapters and dropped tokens."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CPU, FILES, batch, build, flags, save_image, usable
from safetensors.torch import load_file
from torch import nn

from ucvme import fit, load
from ucvme.models.adapters import Adapted, DropTokens
from ucvme.recipes.resolve import Facts, resolve
from ucvme.training.step import Stepper

SHAPE = (3, 32, 32)
TINY = {"encoder": "test_vit", "size": 32, "pretrained": False, "frozen_stages": 1}
LIGHT = TINY | {"adapter_rank": 2, "token_drop": 0.5}


def test_an_adapter_starts_as_its_layer_and_equals_the_merged_weights():
    torch.manual_seed(0)
    layer, x = nn.Linear(5, 3), torch.randn(2, 4, 5)
    adapted = Adapted(layer, 2)
    torch.testing.assert_close(adapted(x), layer(x))
    adapted.up.data.normal_()
    merged = x @ (layer.weight.T + adapted.down.T @ adapted.up) + layer.bias
    torch.testing.assert_close(adapted(x), merged)
    thin = [adapted.down, adapted.up]
    gradients = [torch.autograd.grad(y.square().sum(), thin) for y in (adapted(x), merged)]
    torch.testing.assert_close(*gradients)


def test_most_steps_and_no_predictions_lose_patches_and_never_the_class_token():
    method, seen = build("supervised", SHAPE, **LIGHT), []
    method.network.encoder.pool.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1]))
    for step in range(8):
        method.before_step(step)
        method(batch(2, (5, 64)))
    assert seen == [5, 3, 3, 3] * 2
    tokens, drop = torch.arange(12.0).expand(2000, 12)[..., None], DropTokens(0.4, 2)
    kept = drop(tokens)[..., 0].long()
    assert kept.shape == (2000, 8) and (kept[:, :2] == torch.tensor([0, 1])).all()
    assert (kept.sort().values.diff() > 0).all()
    assert (kept.flatten().bincount()[2:] / 2000).tolist() == pytest.approx([0.6] * 10, abs=0.04)
    with torch.no_grad():
        assert drop(tokens).equal(tokens)
    assert drop.eval()(tokens).equal(tokens)


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_each_network_trains_its_own_adapters_on_shared_fixed_weights(precision):
    method = build("ucvme", SHAPE, precision=precision, **LIGHT)
    first, second = (dict(net.encoder.stages.named_parameters()) for net in method.networks)
    before = {name: weight.clone() for name, weight in first.items()}
    rows = batch(4, SHAPE)
    Stepper(method, CPU, lambda _: (rows, rows))(50, {})
    for name, weight in first.items():
        is_adapter = name.endswith((".down", ".up"))
        assert (weight is second[name]) == weight.equal(before[name]) == (not is_adapter)


@pytest.mark.parametrize("method", ["ucvme", "mean_teacher"])
def test_a_run_saves_shared_weights_once_and_loads_whole(method, tables, tmp_path):
    model = fit(
        tables["image"],
        target="y",
        steps=4,
        out=tmp_path,
        **usable(FILES | LIGHT | {"method": method}),
    )
    saved = load_file(tmp_path / "model.safetensors").values()
    assert sum(map(torch.numel, saved)) == sum(
        map(torch.numel, model.predictor.method.parameters())
    )
    predictions = (scorer.predict(tables["image"]) for scorer in (model, load(tmp_path)))
    pd.testing.assert_frame_equal(*predictions)


@pytest.mark.parametrize("setting", [{"adapter_rank": 4}, {"token_drop": 0.5}])
def test_other_encoders_are_refused(setting, tables, tmp_path, refusal):
    message = refusal("fit", tables["image"], "--out", tmp_path, *flags("image", **setting))
    assert "vision transformer" in message


def test_rounding_the_fixed_layers_once_changes_no_trained_weight(tables, monkeypatch):
    def trained():
        settings = FILES | LIGHT | {"precision": "bf16"}
        model = fit(tables["image"], target="y", steps=3, **settings)
        assert all(weight.dtype == torch.float32 for weight in model.predictor.method.parameters())
        return [weight for weight in model.predictor.method.parameters() if weight.requires_grad]

    once = trained()
    monkeypatch.setattr("ucvme.training.loop.fixed_layers_cast", lambda *_: nullcontext())
    assert all(map(torch.equal, once, trained()))


@pytest.mark.parametrize("rank", [0, 8])
def test_only_adapters_get_the_adapters_learning_rate(rank):
    config = resolve({"adapter_rank": rank}, Facts("image", 1000)).config
    assert (config.token_drop > 0) == (config.lr > 1e-4) == (rank > 0)


@pytest.mark.parametrize(("label", "token_drop"), [("colour", 0.5), ("place", 0.0)])
def test_patches_are_dropped_only_if_no_part_holds_the_label(label, token_drop, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"colour": rng.integers(60, 90, 400), "place": rng.integers(28, size=400)})
    frame["path"] = [f"{number}.png" for number in frame.index]
    for colour, place, path in frame.itertuples(index=False):
        pixels = np.full((32, 32, 3), [colour, 70, 70], np.uint8)
        pixels[14:18, place : place + 4] = 255
        save_image(tmp_path / path, pixels)
    frame["colour"] += rng.normal(0, 4, len(frame))
    settings = TINY | {"adapter_rank": 2, "augment": {}}
    model = fit(frame[["path", label]], root=tmp_path, target=label, steps=1, **settings)
    assert model.record.config.token_drop == token_drop
