"""The tuned step against one written straight from the paper."""

import json
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import CPU, batch, build
from torch.nn import functional as F

from ucvme.datasets.batches import Sampler
from ucvme.devices import autocast, place
from ucvme.models.dropout import random_dropout
from ucvme.training.step import Stepper, lr_factor, unlabeled_weight

PAPER = {"dropout": 0.05, "dropout_stages": 3, "unlabeled_weight": 10.0, "ramp": 0.0}
PAPER |= {"pseudo_labels": "sampled", "likelihood": "gaussian", "strong_augment": {}}
PAPER["frozen_stages"] = 0


def literal_loss(networks, labeled, unlabeled, masks):
    def whole_pass(network, x):
        first, *later = network.encoder.stages
        x = first(x)
        for stage in later:
            x = stage(x * next(masks))
        x = x.flatten(2).mean(2).float()
        return torch.stack([head(x * next(masks)) for head in network.heads])

    def nll(mean, y, z):
        return F.gaussian_nll_loss(mean, y, z.exp())

    with torch.no_grad():
        draws = [whole_pass(net, unlabeled.views["weak"]) for net in networks for _ in range(5)]
    students = [whole_pass(network, unlabeled.views["weak"]) for network in networks]
    pseudo, pseudo_z = torch.stack(draws).mean(0)
    total = 10 * sum(nll(mean, pseudo, pseudo_z) + F.mse_loss(z, pseudo_z) for mean, z in students)
    (a, z_a), (b, z_b) = (whole_pass(network, labeled.views["weak"]) for network in networks)
    total = total + sum(nll(mean, labeled.target, (z_a + z_b) / 2) for mean in (a, b))
    return total + F.mse_loss(z_a, z_b)


@pytest.mark.parametrize(
    ("encoder", "shape", "checkpointing"),
    [
        ("resnet18", (3, 32, 32), False),
        ("small_cnn", (3, 16, 16), True),
        ("r2plus1d_18", (3, 2, 16, 16), False),
    ],
)
def test_same_loss_and_gradients_as_a_literal_step(encoder, shape, checkpointing):
    method = build(
        "ucvme",
        shape,
        encoder=encoder,
        precision="float32",
        checkpoint_activations=checkpointing,
        **PAPER,
    )
    literal, masks = deepcopy(method.double().networks), []

    def recording_dropout(x):
        masks.append(random_dropout(torch.ones_like(x), 0.05))
        return x * masks[-1]

    method.drop = recording_dropout
    labeled, unlabeled = (batch(4, shape) for _ in range(2))
    labeled, unlabeled = (
        replace(b, views={"weak": b.views["weak"].double()}) for b in (labeled, unlabeled)
    )
    stepper = Stepper(place(method, CPU), CPU, None)
    stepper.unlabeled_weight.fill_(10)
    terms = stepper.gradients(labeled, unlabeled)
    expected = literal_loss(literal, labeled, unlabeled, iter(masks))
    expected.backward()
    total = sum(term * (10 if "unlabeled" in name else 1) for name, term in terms.items())
    assert total.item() == pytest.approx(expected.item(), rel=1e-6)
    for ours, theirs in zip(method.networks.parameters(), literal.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-5 * theirs.grad.norm() + 1e-9


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_dropout_has_its_rate_in_every_channel_and_keeps_the_mean(layout):
    torch.manual_seed(0)
    dropped = random_dropout(torch.ones(50, 7, 31, 31).contiguous(memory_format=layout), 0.05)
    assert (dropped == 0).float().mean((0, 2, 3)).tolist() == pytest.approx([0.05] * 7, abs=0.004)
    assert dropped.mean() == pytest.approx(1, abs=0.002)
    assert dropped.is_contiguous(memory_format=layout)


def test_the_heads_dropout_variance_is_that_of_many_draws():
    network, features = build("ucvme").networks[0], torch.randn(1, 128)
    sampled = network.heads[0](F.dropout(features.expand(20_000, -1), 0.2)).var()
    assert network.head_dropout_variance(features, 0.2).item() == pytest.approx(
        sampled.item(), rel=0.05
    )


def test_terms_are_float32_under_bf16():
    method = build("ucvme", (3, 16, 16), encoder="small_cnn", **PAPER | {"draws": 1})
    labeled, unlabeled = batch(4, (3, 16, 16)), batch(4, (3, 16, 16))
    with torch.autocast("cpu", torch.bfloat16):
        terms = method(labeled) | method(labeled, unlabeled)
    assert [term.dtype for term in terms.values()] == [torch.float32] * 4


def test_bf16_gradients_follow_float32s_in_every_layer():
    # Autocast caches cast weights: a cast made for the pseudo-labels must not cut the gradient.
    gradients = []
    for precision in ("float32", "bf16"):
        method = build("ucvme", (3, 16, 16), encoder="small_cnn", **PAPER | {"dropout": 0.0})
        rows = batch(16, (3, 16, 16))
        with autocast(CPU, precision):
            sum(method(rows, rows).values()).backward()
        gradients.append([parameter.grad.flatten() for parameter in method.parameters()])
    assert all(F.cosine_similarity(a, b, 0) > 0.9 for a, b in zip(*gradients, strict=True))


def test_the_papers_schedule():
    from experiments.benchmarks.step import paper_config

    config = paper_config(encoder="resnet50")
    assert config.steps == 30 * 62
    rates = [lr_factor(config, step) for step in (0, 619, 620, 1239, 1240)]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01])
    assert unlabeled_weight(config, 0) == 10
    sampler = Sampler(torch.arange(1000).numpy(), 32, 2, (0,))
    counts = torch.cat([torch.tensor(sampler.at(step)) for step in range(62)]).bincount()
    assert counts.sum() == 1984 and counts.max() == 2


def test_recomputed_activations_move_batchnorms_averages_once():
    def averages(checkpointing):
        method = build(
            "supervised", (3, 16, 16), encoder="small_cnn", checkpoint_activations=checkpointing
        )
        method(batch(4, (3, 16, 16)))["regression"].backward()
        return [x for name, x in method.named_buffers() if "running" in name]

    torch.testing.assert_close(averages(True), averages(False))


def test_compiling_covers_every_stage_with_and_without_gradients(monkeypatch):
    graphs, real = [], torch.compile
    counting = partial(real, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", counting)
    settings = PAPER | {"draws": 1, "strong_augment": {"noise": 0.1}, "compile": True}
    method, rows = (
        build("ucvme", (3, 16, 16), encoder="small_cnn", **settings),
        batch(4, (3, 16, 16)),
    )
    Stepper(method, CPU, lambda _: (rows, rows))(0, {})
    assert len(graphs) == 12  # torch's own limit is 8, after which stages would run uncompiled


def test_the_step_benchmark_runs():
    work = ["--encoder=resnet18", "--size=32", "--batch=2", "--steps=1"]
    command = [sys.executable, "-m", "experiments.benchmarks.step", *work]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    assert json.loads(printed).keys() == {"seconds_per_step", "peak_gib"}
