import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from ucvme import metrics
from ucvme.losses import (
    ConsistencyRegLoss,
    NoisyTargetGaussianNLL,
    PseudoLabelConsistencyLoss,
    PseudoLabelNLL,
    UCVMELoss,
)
from ucvme.utils import generate_pseudo_labels, update_ema_teacher_

CASES = json.loads((Path(__file__).parent / "fixtures/official_loss_cases.json").read_text())
PAGE = list((Path(__file__).parents[2] / "shared/spec").glob("000_*.txt"))
T = torch.tensor


def draws(count, *shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, *shape, generator=generator, dtype=torch.float64).unbind()


@pytest.mark.parametrize("case", CASES)
def test_ucvme_loss_matches_the_authors_code(case):
    given = {k: T(v, dtype=torch.float64) for k, v in case.items() if isinstance(v, list)}
    names = ("labeled_mean", "labeled_log_var", "unlabeled_mean", "unlabeled_log_var")
    outputs = [given[name].requires_grad_() for name in names]
    pseudo = (given["draws_mean"].mean((0, 1)), given["draws_log_var"].mean((0, 1)))
    loss_fn = UCVMELoss(unlabeled_weight=case["unlabeled_weight"])
    loss = loss_fn(
        labeled=outputs[:2], target=given["target"], unlabeled=outputs[2:], pseudo=pseudo
    )
    loss.backward()
    expected = case["expected"]
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-9)
    unlabeled = sum(loss_fn.unlabeled_terms(outputs[2:], pseudo).values())
    assert unlabeled.item() == pytest.approx(expected["unlabeled_loss"], abs=1e-9)
    for name, output in zip(names, outputs, strict=True):
        np.testing.assert_allclose(output.grad, expected[f"grad_{name}"], atol=1e-9, rtol=0)


def test_the_papers_equation_3_and_the_damped_loss():
    mean, z = draws(2, 2, 5)
    (y,) = draws(1, 5, seed=1)
    plain = UCVMELoss(consistency=False, shared_variance=False)((mean, z), y)
    assert plain == pytest.approx(sum(F.gaussian_nll_loss(mean[m], y, z[m].exp()) for m in (0, 1)))
    damped = UCVMELoss(consistency=False, shared_variance=False, likelihood="damped")
    by_hand = (mean - y) ** 2 / (2 * torch.exp(0.05 * z)) + 5 * z / 2
    assert damped((mean, z), y) == pytest.approx(by_hand.mean(1).sum())
    assert torch.allclose(damped.log_variance(z).exp(), 100 * torch.exp(0.05 * z))


def test_the_absolute_loss_pulls_every_mean_alike_and_fits_the_laplace_variance():
    errors = torch.tensor([0.5, -2.0, 3.0])
    mean = errors.repeat(2, 1).requires_grad_()
    # A Laplace distribution whose mean absolute error is b has the variance 2b².
    z = (2 * (errors.abs() - 0.05) ** 2).log().repeat(2, 1).requires_grad_()
    UCVMELoss(likelihood="absolute")((mean, z), torch.zeros(3)).backward()
    torch.testing.assert_close(mean.grad, errors.sign().repeat(2, 1) * 2**0.5 / 3)
    torch.testing.assert_close(z.grad, torch.zeros(2, 3))


@pytest.mark.skipif(not PAGE, reason="needs a copy of the torchregress page")
def test_the_torchregress_pages_examples_run_as_written():
    text = PAGE[0].read_text().replace("torchregress", "ucvme")
    examples = re.findall(
        r"^(?:import torch\n)?from ucvme.*\n(?:(?![A-Z]).*\n)+", text, re.MULTILINE
    )
    assert len(examples) == 5
    free = "mean log_var target pseudo_target pseudo_confidence student_pred teacher_pred mu var "
    free += "target_with_placeholders teacher_mean teacher_log_var y_noisy y_var teacher_mu conf"
    for example in examples:
        names = {name: torch.rand(64, 1) for name in free.split()}
        names |= {"label_mask": torch.rand(64, 1) < 0.5}
        names |= {"student": nn.Linear(1, 1), "ema_teacher": nn.Linear(1, 1)}
        exec(example, names)
        (result,) = (names[name] for name in ("loss", "report", "accepted") if name in names)
        values = result.values() if isinstance(result, dict) else [result]
        assert all(value.isfinite().all() for value in values)


def test_the_pages_calls_match_independent_oracles():
    mean, log_var, target, pseudo_target, teacher_pred = (x.float() for x in draws(5, 64, 1))
    variance, confidence = torch.rand(64, 1) * 0.05, torch.rand(64, 1)
    label_mask = torch.arange(64)[:, None] < 20
    weak = {
        "pseudo_target": pseudo_target,
        "pseudo_confidence": confidence,
        "label_mask": label_mask,
    }

    noisy = NoisyTargetGaussianNLL()((mean, log_var), target, target_variance=variance)
    assert noisy == pytest.approx(
        -stats.norm.logpdf(target, mean, (log_var.exp() + variance).sqrt()).mean()
    )

    def nll(y):
        return F.gaussian_nll_loss(mean, y, log_var.exp(), full=True, reduction="none")

    loss = PseudoLabelNLL(pseudo_weight=0.8)((mean, log_var), target, **weak)
    pseudo = (confidence * nll(pseudo_target))[20:].mean()
    assert loss == pytest.approx(float(nll(target)[:20].mean() + 0.8 * pseudo), rel=1e-5)

    loss_fn = PseudoLabelConsistencyLoss(
        pseudo_weight=0.8, consistency_weight=0.25, confidence_threshold=0.35
    )
    loss = loss_fn(mean, target.where(label_mask, torch.nan), teacher_pred=teacher_pred, **weak)
    pseudo = (confidence * (confidence >= 0.35) * (mean - pseudo_target) ** 2)[20:].mean()
    teacher = F.mse_loss(mean[20:], teacher_pred[20:])
    assert loss == pytest.approx(F.mse_loss(mean[:20], target[:20]) + 0.8 * pseudo + 0.25 * teacher)

    labels, trust, accepted = generate_pseudo_labels(
        mean, log_variance=log_var, confidence_threshold=0.35
    )
    assert labels.equal(mean) and accepted.equal(trust >= 0.35) and 32 <= accepted.sum() < 64

    report = metrics.uncertain_gt_metrics_report(
        pred_mean=mean,
        pred_variance=log_var.exp(),
        target=target,
        target_variance=variance,
        teacher_pred=teacher_pred,
        pseudo_confidence=confidence,
    )
    torch.testing.assert_close(
        report,
        {
            "NoisyTargetNLL": noisy,
            "ConsistencyMSE": F.mse_loss(mean, teacher_pred),
            "PseudoAcceptanceRate": (confidence >= 0.5).sum() / 64,
        },
    )
    assert metrics.consistency_error(mean, target, p=1) == pytest.approx(F.l1_loss(mean, target))


@pytest.mark.parametrize(
    ("reduction", "expected"), [("mean", 2.85), ("sum", 2.85), ("none", [1, 1.85])]
)
def test_worked_case(reduction, expected):
    loss = PseudoLabelConsistencyLoss(0.8, 0.25, reduction=reduction)(
        T([0.0, 0]),
        T([1, torch.nan]),
        label_mask=T([True, False]),
        pseudo_target=T([0.0, 2]),
        pseudo_confidence=T([1, 0.5]),
        teacher_pred=T([0.0, 1]),
    )
    assert loss.tolist() == pytest.approx(expected)


def test_point_losses_match_torch():
    mean, y = draws(2, 9, 2)
    huber = PseudoLabelConsistencyLoss(supervised_loss="huber", delta=0.4)(mean, y)
    assert huber == pytest.approx(F.huber_loss(mean, y, delta=0.4))
    assert PseudoLabelConsistencyLoss(supervised_loss="mae")(mean, y) == pytest.approx(
        F.l1_loss(mean, y)
    )
    assert ConsistencyRegLoss(3.0)(mean, y) == pytest.approx(3 * F.mse_loss(mean, y))


def all_losses(seed, placeholder=None, pseudo_weight=0.5, consistency_weight=0.25):
    """Each loss on one random case, with `placeholder` in every position that it must not read."""
    mean, log_var, y, q, t, *rest = draws(11, 12, 2, seed=seed)
    confidence, variance, weights, scores = (x.sigmoid() for x in rest[:4])
    mask, has_label = rest[4] > -0.7, rest[5] > 0

    def kept(x, keep):
        return x if placeholder is None else x.where(keep, placeholder)

    mean, log_var = (kept(x, mask).requires_grad_() for x in (mean, log_var))
    common = {"mask": mask, "weights": kept(weights, mask)}
    weak = common | {
        "label_mask": has_label,
        "pseudo_target": kept(q, mask & ~has_label & (confidence >= 0.4)),
        "pseudo_confidence": kept(confidence, mask & ~has_label),
        "propensity_scores": kept(scores, mask & has_label),
    }
    labels, teacher = kept(y, mask & has_label), kept(t, mask & ~has_label)
    values = [
        NoisyTargetGaussianNLL()((mean, log_var), kept(y, mask), kept(variance, mask), **common),
        ConsistencyRegLoss(consistency_weight)(mean, kept(t, mask), **common),
        PseudoLabelNLL(pseudo_weight, 0.4)((mean, log_var), labels, **weak),
        PseudoLabelConsistencyLoss(pseudo_weight, consistency_weight, 0.4)(
            mean, labels, teacher_pred=teacher, **weak
        ),
    ]
    return torch.stack(values), mean, log_var


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("placeholder", [torch.nan, torch.inf, -torch.inf])
def test_placeholders_reach_neither_loss_nor_gradient(seed, placeholder):
    results = []
    for values, *outputs in (all_losses(seed), all_losses(seed, placeholder)):
        results.append((values, *torch.autograd.grad(values.sum(), outputs)))
    assert all(clean.equal(dirty) for clean, dirty in zip(*results, strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_each_weight_scales_its_own_term(seed):
    base, pseudo, teacher, both = (
        all_losses(seed, None, *w)[0] for w in [(0, 0), (1, 0), (0, 1), (3, 7)]
    )
    assert (pseudo != base).tolist() == [False, False, True, True]
    assert (teacher != base).tolist() == [False, True, False, True]
    assert torch.allclose(both, base + 3 * (pseudo - base) + 7 * (teacher - base))


def test_propensity_is_clipped_normalised_and_supervised_only():
    loss = PseudoLabelConsistencyLoss(pseudo_weight=1.0)(
        T([0.0, 0, 0]),
        T([1, 2, torch.nan]),
        pseudo_target=T([0.0, 0, 3]),
        propensity_scores=T([0.5, 0.001, 0.1]),
    )
    assert loss == pytest.approx((2 * 1 + 20 * 4) / 22 + 9)


def test_a_term_with_no_entries_is_zero_and_row_masks_apply_to_rows():
    mean, y = draws(2, 3, 3)
    assert ConsistencyRegLoss()(mean, y, mask=torch.zeros(3)) == 0
    assert ConsistencyRegLoss()(mean, y, mask=T([1, 0, 0])) == pytest.approx(
        F.mse_loss(mean[0], y[0])
    )


def test_misuse_raises():
    column, flat = torch.zeros(4, 1), torch.zeros(4)
    with pytest.raises(ValueError, match="shape"):
        NoisyTargetGaussianNLL()((column, column), flat)
    with pytest.raises(ValueError, match="shape"):
        UCVMELoss()((torch.zeros(2, 4), torch.zeros(2, 4)), column)
    with pytest.raises(ValueError, match="target_variance"):
        NoisyTargetGaussianNLL()((flat, flat), flat, flat - 1)
    with pytest.raises(TypeError):
        ConsistencyRegLoss()(flat, flat, weigths=flat)
    assert NoisyTargetGaussianNLL(check_values=False)((flat, flat), flat, flat - 1).isfinite()


def test_losses_compile_whole_and_stay_float32_under_autocast():
    mean, log_var, y, q = (x.float() for x in draws(4, 2, 8))
    calls = [
        (NoisyTargetGaussianNLL(), ((mean, log_var), y, q.abs()), {}),
        (ConsistencyRegLoss(), (mean, y), {}),
        (PseudoLabelNLL(), ((mean, log_var), y), {"pseudo_target": q, "label_mask": y > 0}),
        (PseudoLabelConsistencyLoss(), (mean, y), {"teacher_pred": q, "label_mask": y > 0}),
        (UCVMELoss(), ((mean, log_var), y[0], (mean, log_var), (q[0], q[1])), {}),
    ]
    for loss, args, kwargs in calls:
        compiled = torch.compile(loss, fullgraph=True, backend="eager")
        assert compiled(*args, **kwargs) == loss(*args, **kwargs)
    with torch.autocast("cpu", torch.bfloat16):
        loss = ConsistencyRegLoss()(T([55.5]).bfloat16(), T([55.6]))
    assert loss.item() == pytest.approx(0.01, rel=1e-3)


def test_importing_the_losses_loads_only_torch():
    code = "import torch, sys; before = set(sys.modules); "
    code += "import ucvme.losses, ucvme.utils, ucvme.metrics; "
    code += "print({name.split('.')[0] for name in set(sys.modules) - before})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{'ucvme'}"


def test_pseudo_label_confidence():
    mean, log_var = torch.zeros(3, requires_grad=True), T([0.25, 1, 9]).log()
    target, confidence, accepted = generate_pseudo_labels(
        mean, log_variance=log_var, max_std=2, confidence_threshold=0.5
    )
    assert confidence.tolist() == pytest.approx([0.75, 0.5, 0])
    assert accepted.tolist() == [True, True, False] and not target.requires_grad
    assert generate_pseudo_labels(mean, log_variance=torch.ones(3), confidence_threshold=0.9)[
        2
    ].all()


def test_ema_matches_torchs_and_sees_through_compile():
    student, teacher = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    student(torch.randn(5, 2))
    expected = [p.detach().clone() for p in teacher.parameters()]
    torch.optim.swa_utils.get_ema_multi_avg_fn(0.95)(expected, list(student.parameters()), None)
    update_ema_teacher_(teacher, torch.compile(student, backend="eager"), momentum=0.95)
    torch.testing.assert_close(list(teacher.parameters()), expected)
    assert teacher[1].running_mean.equal(student[1].running_mean)
    with pytest.raises(ValueError, match="same parameters"):
        update_ema_teacher_(teacher, nn.Linear(2, 2))
