"""Low-rank adapters and dropped tokens."""

import pandas as pd
import pytest
import torch
from helpers import FILES, batch, build, flags
from safetensors.torch import load_file
from torch import nn

from ucvme import fit, load
from ucvme.models.adapters import Adapted, DropTokens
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


def test_only_passes_that_learn_lose_patches_and_never_the_class_token():
    torch.manual_seed(0)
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
    Stepper(method, method.config, torch.device("cpu"))(50, rows, rows)
    for name, weight in first.items():
        is_adapter = name.endswith((".down", ".up"))
        assert (weight is second[name]) == weight.equal(before[name]) == (not is_adapter)


@pytest.mark.parametrize("method", ["ucvme", "mean_teacher"])
def test_a_run_saves_shared_weights_once_and_loads_whole(method, tables, tmp_path):
    model = fit(tables["image"], target="y", steps=4, out=tmp_path, method=method, **FILES | LIGHT)
    saved = load_file(tmp_path / "model.safetensors").values()
    assert sum(map(torch.numel, saved)) == sum(map(torch.numel, model.method.parameters()))
    predictions = (scorer.predict(tables["image"]) for scorer in (model, load(tmp_path)))
    pd.testing.assert_frame_equal(*predictions)


@pytest.mark.parametrize("setting", [{"adapter_rank": 4}, {"token_drop": 0.5}])
def test_other_encoders_are_refused(setting, tables, tmp_path, refusal):
    message = refusal("fit", tables["image"], "--out", tmp_path, *flags("image", **setting))
    assert "vision transformer" in message
