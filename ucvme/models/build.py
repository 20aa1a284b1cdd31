"""From a recipe and the shape of one input to a frozen trunk and fresh encoders."""

from copy import deepcopy
from functools import cached_property
from itertools import pairwise

import torch
from torch import nn

from ucvme.errors import UserError, first_line
from ucvme.models import images, video
from ucvme.models.adapters import tunable_copies
from ucvme.models.encoder import Encoder, MeanPool, Trunk
from ucvme.models.images import Parts
from ucvme.models.options import EncoderOptions

CUSTOM = "custom"  # the encoder's name in a run that was given an nn.Module
FROM_SCRATCH = ("mlp", "small_cnn")


def mlp(features: int) -> Parts:
    widths = pairwise((features, 128, 128, 128))
    return [nn.Sequential(nn.Linear(*pair), nn.SiLU()) for pair in widths], nn.Identity()


@torch.no_grad()
def _width(name: str, parts: Parts, shape: tuple[int, ...]) -> int:
    whole = nn.Sequential(*parts[0], parts[1]).eval()
    try:
        width = whole(torch.zeros(1, *shape)).shape[1]
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The encoder {name} cannot take inputs of shape {list(shape)}: {first_line(error)}\n"
            "Give the --size that it was made for, or another encoder."
        ) from None
    whole.train()
    return width


def _parts(config: EncoderOptions, shape: tuple[int, ...], pretrained: bool) -> Parts:
    name, is_table, is_video = config.encoder, len(shape) == 1, len(shape) == 4
    if is_table != (name == "mlp"):
        raise UserError(f"Tables of features take the mlp encoder, and nothing else does: {name}.")
    if is_table:
        return mlp(shape[0])
    if name == "r2plus1d_18":
        if not is_video:
            raise UserError("r2plus1d_18 is for video. For images, give a timm model's name.")
        if config.frame_differences:
            raise UserError("--frame-differences is for an image encoder, not r2plus1d_18.")
        return video.r2plus1d_18(pretrained, config.weights)
    if name == "small_cnn":
        parts = images.small_cnn(shape[0])
    else:
        parts = images.timm_encoder(name, shape[0], shape[-1], pretrained, config.weights)
    parts = parts[0][: config.depth], parts[1]
    if is_video:
        width = _width(name, parts, (shape[0], *shape[2:]))
        return video.framewise(parts, width, shape[1], config.frame_differences)
    return parts


def _own_pixels(name: str) -> torch.Tensor:
    if name == "r2plus1d_18":
        return torch.tensor(video.KINETICS_PIXELS)
    return torch.tensor([images.published(name).mean, images.published(name).std])


class Backbone:
    """Holds the one trunk, and makes an encoder for each of a method's networks.

    `shape` is one input's: (features,), (bands, height, width) or (3, frames, height, width).
    `pixels` are the mean and the deviation by which the inputs have been standardised.
    """

    def __init__(
        self,
        config: EncoderOptions,
        shape: tuple[int, ...],
        custom: nn.Module | None = None,
        load_pretrained: bool = True,
        pixels: tuple[list[float], list[float]] | None = None,
    ) -> None:
        self.config, self.shape, self.pixels = config, shape, pixels
        if custom is not None:
            self.parts: Parts = [deepcopy(custom).cpu()], MeanPool()
        elif config.encoder == CUSTOM:
            raise UserError("This run has your own encoder: use ucvme.load(run, encoder=module).")
        else:
            self.parts = _parts(config, shape, load_pretrained and config.pretrained)
        if config.frozen_stages > len(self.parts[0]):
            raise UserError(f"frozen_stages: {config.encoder} has {len(self.parts[0])} stages.")
        if (config.adapter_rank or config.token_drop) and not isinstance(
            self.parts[1], images.TokenPool
        ):
            raise UserError("adapter_rank and token_drop need a vision transformer on images.")
        self.width = _width(config.encoder, self.parts, shape)

    @cached_property
    def trunk(self) -> Trunk:
        config, scaling = self.config, None
        if self.pixels and config.pixel_statistics == "encoder":
            (mean, deviation), wanted = torch.tensor(self.pixels), _own_pixels(config.encoder)
            scaling = torch.stack([deviation, mean - wanted[0]]) / wanted[1]
        return Trunk(self.parts[0][: config.frozen_stages], scaling)

    def encoder(self) -> Encoder:
        config = self.config
        # Pretrained networks start equal; those from scratch start apart, for a better ensemble.
        fresh = config.encoder in FROM_SCRATCH
        stages, pool = _parts(config, self.shape, False) if fresh else self.parts
        dropout_stages = min(config.dropout_stages, len(stages) - 1)  # never on the input itself
        stages, pool = stages[config.frozen_stages :], deepcopy(pool)
        if isinstance(pool, images.TokenPool):
            stages = tunable_copies(
                stages, config.adapter_rank, config.token_drop, pool.prefix_tokens
            )
        else:
            stages = deepcopy(stages)
        return Encoder(stages, pool, self.width, dropout_stages, config.checkpoint_activations)
