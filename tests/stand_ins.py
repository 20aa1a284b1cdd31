"""Tiny encoders with seeded weights, in place of any download. Run it as the `ucvme` command."""

from unittest.mock import patch

import timm
import torch
from torch import nn

from ucvme.cli import main


def _create_model(name, pretrained=False, *, real=timm.create_model, **options):
    is_transformer = name.startswith("vit_")
    tiny = {"embed_dim": 8, "num_heads": 2} if is_transformer else {"channels": (8, 8, 16, 16)}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = real(name, **options | tiny)
    if is_transformer:  # as many stages as before, of which few do any work
        model.blocks = nn.Sequential(
            *(nn.Identity() if n % 8 else b for n, b in enumerate(model.blocks))
        )
    return model


def standing_in():
    return patch.object(timm, "create_model", _create_model)


if __name__ == "__main__":
    with standing_in():
        main()
