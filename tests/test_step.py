"""The tuned step against one written straight from the paper."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from helpers import CPU, batch, build
from torch.nn import functional as F

from ucvme.datasets.batches import Sampler
from ucvme.models.dropout import random_dropout
from ucvme.training.machine import autocast, place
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
    terms = Stepper(place(method, CPU), method.config, CPU).gradients(0, labeled, unlabeled)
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


def test_a_step_has_no_graph_break_and_float32_terms_under_bf16():
    method = build("ucvme", (3, 16, 16), encoder="small_cnn", **PAPER | {"draws": 1})
    labeled, unlabeled = batch(4, (3, 16, 16)), batch(4, (3, 16, 16))
    compiled = torch.compile(method, fullgraph=True, backend="eager")
    with torch.autocast("cpu", torch.bfloat16):
        terms = compiled(labeled) | compiled(labeled, unlabeled)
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


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_cuda_step_never_waits_for_the_device():
    from experiments.benchmarks.step import paper_config
    from experiments.benchmarks.workload import Workload

    device = torch.device("cuda", 0)
    work = Workload(paper_config(device, encoder="resnet18", size=64), device, video=False)
    work.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = work.stepper(1, work.labeled, work.unlabeled)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(term.isfinite() and term.dtype == torch.float32 for term in terms.values())
