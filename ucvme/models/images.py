"""Image encoders, cut into stages."""

import logging
import re
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucvme.errors import UserError, first_line
from ucvme.models.encoder import MeanPool

Parts = tuple[list[nn.Module], nn.Module]  # the stages, and the pooling
CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
log = logging.getLogger(__name__)


def small_cnn(bands: int) -> Parts:
    """Four plain stages that train from scratch in seconds, with nothing to download."""
    stages: list[nn.Module] = []
    for width, stride in ((16, 2), (32, 2), (64, 2), (128, 1)):
        convolution = nn.Conv2d(bands, width, 3, stride, padding=1, bias=False)
        stages.append(nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)))
        bands = width
    return stages, MeanPool()


def resnet_parts(model: Any, *stem: nn.Module) -> Parts:
    """The stem joins the first stage: the paper has no dropout between them."""
    first = nn.Sequential(*stem, model.layer1)
    return [first, model.layer2, model.layer3, model.layer4], MeanPool()


class PatchEmbedding(nn.Module):
    """The part of a timm vision transformer that is left when its blocks are taken out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        model = self.model
        if tuple(x.shape[-2:]) != model.patch_embed.img_size:
            x = F.interpolate(x, model.patch_embed.img_size, mode="bilinear")
        return model.forward_features(x)


class TokenPool(nn.Module):
    """The first token (the class token) beside the mean patch token."""

    def __init__(self, norm: nn.Module, prefix_tokens: int) -> None:
        super().__init__()
        self.norm = norm
        self.prefix_tokens = prefix_tokens

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.norm(tokens.float())
        pooled = torch.cat([tokens[:, 0], tokens[:, self.prefix_tokens :].mean(1)], dim=1)
        return pooled / 4  # token norms are large: a fresh head would start far from the labels


def _transformer_parts(model: Any, size: int) -> Parts:
    patch = model.patch_embed.patch_size[0]
    side = -(-size // patch) * patch  # whole patches, so that no edge is cut off
    model.set_input_size(img_size=(side, side))
    blocks, pool = list(model.blocks), TokenPool(model.norm, model.num_prefix_tokens)
    model.blocks, model.norm = nn.Sequential(), nn.Identity()
    model.fc_norm = model.attn_pool = None
    return [PatchEmbedding(model), *blocks], pool


def published(name: str) -> Any:
    """timm's facts about a model's pretrained weights."""
    import timm  # takes seconds, which tables need not pay

    # A name such as hf-hub:… would make timm fetch a stranger's configuration.
    with suppress(RuntimeError):
        if ":" not in name and timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    raise UserError(f"Unknown encoder {name!r}. Give a timm model's name, such as resnet18.")


def is_resnet(name: str) -> bool:
    """Whether the model is cut into a ResNet's stages. Some of that name are built otherwise."""
    if not re.match(r"resnet\d", name):
        return False
    import timm

    return timm.models.is_model_in_modules(name, ["resnet"])


@cache
def is_plain_transformer(name: str) -> bool:
    """Whether the model can be cut at its blocks, and resized to any side."""
    import timm

    if not published(name).fixed_input_size:
        return False
    with torch.device("meta"):
        return isinstance(timm.create_model(name), timm.models.VisionTransformer)


def _from_hub(repository: str, file: str) -> dict[str, Any]:
    """Where timm is to find the weights. A fit builds many encoders, and only one should ask."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(repository, file), str):
        return {"file": cached, "custom_load": False}
    with suppress(Exception):  # the download itself reports what is wrong
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file)).size or 0
        log.warning("Downloading %s from huggingface.co, once: %.0f MB.", repository, size / 1e6)
    return {}


def timm_encoder(name: str, bands: int, size: int, pretrained: bool, weights: str | None) -> Parts:
    """ResNets and vision transformers are cut at their blocks; any other model is one stage."""
    import timm

    facts, source = published(name), {"file": weights} if weights else {}
    if name == CLIP:  # the file that timm would ask for is a pickle
        source["hf_hub_filename"] = "open_clip_model.safetensors"
    if pretrained and not weights and facts.hf_hub_id:
        source |= _from_hub(facts.hf_hub_id, source.get("hf_hub_filename", "model.safetensors"))
    options: dict[str, Any] = {"pretrained_cfg_overlay": source}
    if facts.fixed_input_size and not is_plain_transformer(name):
        options["img_size"] = size
    try:
        model: Any = timm.create_model(name, pretrained, in_chans=bands, num_classes=0, **options)
        if isinstance(model, timm.models.VisionTransformer):
            return _transformer_parts(model, size)
    except Exception as error:  # the hub client and the models raise many unrelated types
        if not pretrained:
            raise UserError(f"Could not build {name} at {size} px: {first_line(error)}") from None
        raise UserError(
            f"Could not load the weights of {name}: {first_line(error)}\n"
            "Go online, or give a local file with --weights, or use --pretrained false."
        ) from None
    if isinstance(model, timm.models.ResNet):
        return resnet_parts(model, model.conv1, model.bn1, model.act1, model.maxpool)
    return [model], nn.Identity()
