"""Table 3: arithmetic per image, counted as the paper does, in multiply-adds of forward passes."""

from collections.abc import Callable, Sequence

import pandas as pd
import torch
from torch.utils.flop_counter import FlopCounterMode

from ucvme.config import Config
from ucvme.methods import method_class
from ucvme.methods.base import Batch, Task
from ucvme.methods.ucvme import UCVME
from ucvme.models.build import Backbone


def _giga_multiply_adds(work: Callable[[], object]) -> float:
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() / 2e9  # torch counts a multiply-add as two


@torch.no_grad()
def count(config: Config) -> dict[str, float]:
    """A training step takes one labelled and one unlabelled image."""
    shape, one = (3, config.size, config.size), torch.ones(1, 1)
    backbone, x = Backbone(config, shape, load_pretrained=False), torch.zeros(1, *shape)
    method = method_class(config.method)(backbone, config, Task([-2.0], [2.0], 1)).eval()
    views = dict.fromkeys(("weak", *method.unlabeled_views), x)
    batch = Batch(views, torch.arange(1), one, one.bool(), one)
    step = _giga_multiply_adds(lambda: method(batch))
    if method.unlabeled_views:
        step += _giga_multiply_adds(lambda: method(batch, batch))
    whole = step
    if isinstance(method, UCVME):  # as the paper words it, each draw is a whole pass
        prefix = _giga_multiply_adds(lambda: method.networks[0].encoder.prefix(x))
        whole += 2 * prefix * (config.draws if config.pseudo_labels == "sampled" else 1)
    return {
        "Our step, in whole passes": whole,
        "Our step, as run": step,
        "Our prediction": _giga_multiply_adds(lambda: method.predict(x)),
    }


def cost_table(published: pd.DataFrame, configs: Sequence[Config]) -> pd.DataFrame:
    """One config for each row of `published`."""
    return pd.DataFrame(
        {"Method": f"{row.method} {row.variant}".strip(), "Published": f"{row.gflops:g}"}
        | {name: f"{value:.1f}" for name, value in count(config).items()}
        for row, config in zip(published.itertuples(), configs, strict=True)
    )
