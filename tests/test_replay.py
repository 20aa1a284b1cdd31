"""A step can be captured as a CUDA graph, and its replay is the eager step."""

import pandas as pd
import pytest
import torch
from helpers import QUICK, usable
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ucvme import UserError, fit
from ucvme.methods import all_methods
from ucvme.methods.supervised import Supervised
from ucvme.methods.ucvme import UCVME
from ucvme.training.step import Stepper

EVERY_AUGMENTATION = {
    "augment": {"flip": 0.5, "shift": 0.1, "zoom": 0.1},
    "strong_augment": {"rotate": 0.1, "color": 0.2, "erase": 0.2, "noise": 0.1},
}
PAPER = {"pseudo_labels": "sampled", "strong_augment": {}, "dropout_stages": 3}
ADAPTERS = {"encoder": "test_vit", "size": 32, "pretrained": False, "adapter_rank": 2}
ADAPTERS |= {"token_drop": 0.5, "pseudo_labels": "fast"}
CASES = [("image", EVERY_AUGMENTATION | {"method": name, "align": True}) for name in all_methods()]
CASES += [("table", {}), ("video", {}), ("image", PAPER), ("image", ADAPTERS)]
CASES += [("image", PAPER | {"optimizer": "sgd"})]
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


class HostTraffic(TorchDispatchMode):
    """Notes each operator that, on a GPU, would wait for the card or copy from the host."""

    def __init__(self):
        super().__init__()
        self.found, self.operators = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators += 1
        name = operator.overloadpacket.__name__
        if name.startswith("index"):  # only a mask makes their shape depend on the data
            waits = any(torch.is_tensor(x) and x.dtype == torch.bool for x in tree_leaves(args[1]))
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = bool(tags & set(operator.tags))
        if waits or name == "lift_fresh":
            self.found.append(name)
        return operator(*args, **kwargs or {})


def traffic_of_a_step(table, monkeypatch, **settings):
    update, watched = Stepper.update, []

    def watching(self, inputs):
        watched.append(HostTraffic())
        # A tensor that is made without naming the inputs' device lands on `meta`, and fails.
        with torch.device("meta"), watched[-1]:
            return update(self, inputs)

    monkeypatch.setattr(Stepper, "update", watching)
    monkeypatch.setattr("ucvme.methods.ssdpkl.STEPS", 1)
    fit(table, target="y", steps=2, validations=1, device="cpu", **settings)
    assert watched[1].operators > 50
    return watched[1].found


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_from_assembly_to_the_optimiser_nothing_waits(kind, settings, tables, monkeypatch):
    settings = usable({"method": "ucvme"} | QUICK[kind] | settings, kind)
    assert traffic_of_a_step(tables[kind], monkeypatch, **settings) == []


@pytest.mark.parametrize(
    "fault", [lambda y: y.sum().item(), lambda y: y[y > 0], lambda y: y.new_tensor([1.0])]
)
def test_a_wait_would_be_noticed(fault, tables, monkeypatch):
    terms = UCVME.labeled_terms
    monkeypatch.setattr(UCVME, "labeled_terms", lambda m, b: (fault(b.target), terms(m, b))[1])
    assert traffic_of_a_step(tables["table"], monkeypatch, method="ucvme", folds=0)


def test_a_users_method_runs_eagerly_unless_it_says_otherwise():
    silent, declared = (type("Own", (Supervised,), body) for body in ({}, {"capturable": True}))
    assert (Supervised.capturable, silent.capturable, declared.capturable) == (True, False, True)


@gpu
@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_replayed_and_eager_steps_agree(kind, settings, tables, tmp_path, monkeypatch):
    monkeypatch.setattr("ucvme.reporting.report.write_report", lambda *_: None)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    settings = usable(
        {"method": "ucvme", "steps": 16, "validations": 4} | QUICK[kind] | settings, kind
    )
    losses = []
    for graph in (False, True):
        out = tmp_path / str(graph)
        fit(tables[kind], target="y", out=out, device="cuda", cuda_graph=graph, **settings)
        losses.append(pd.read_csv(out / "history.csv").filter(regex="^(?!.*seconds)"))
        assert len(replays) >= 12 if graph else not replays
    pd.testing.assert_frame_equal(*losses, rtol=2e-3, atol=1e-4)


@gpu
@pytest.mark.gpu
def test_a_replayed_step_never_waits_and_a_bad_loss_is_still_named(tables, monkeypatch):
    call = Stepper.__call__

    def strict(self, step, inputs):
        if step == 7:
            self.parameters[-1].data.fill_(torch.nan)
        torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
        try:
            return call(self, step, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Stepper, "__call__", strict)
    with pytest.raises(UserError, match="regression loss became nan at step 8"):
        settings = QUICK["image"] | PAPER | {"steps": 30, "validations": 1}
        fit(tables["image"], target="y", cuda_graph=True, **settings)
