"""Deciding every setting: a preset, then what the data show, then the user's flags."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, NamedTuple

from ucvme.config import Config
from ucvme.datasets.source import Kind
from ucvme.errors import UserError
from ucvme.methods import method_class
from ucvme.methods.options import MethodOptions
from ucvme.methods.ucvme import UCVME
from ucvme.models.images import is_resnet
from ucvme.models.options import EncoderOptions
from ucvme.recipes import members, presets
from ucvme.recipes.presets import Settings

DEFAULTS = {entry.name: entry.default for entry in fields(Config) if entry.default is not MISSING}
UNLABELED = ("unlabeled_weight", "unlabeled_batch", "ramp")
FOR_VIDEO = ("frames", "frame_step", "clips", "echonet_clips", "frame_differences")
FOR_FILES = ("size", "depth", "weights", "flip_average")


@dataclass(frozen=True)
class Facts:
    """What the data show. Those with a default are known only once the inputs have been read."""

    kind: Kind
    labels: int
    on_gpu: bool = False
    has_validation: bool = False
    has_columns: bool = False  # features beside files
    skew: float = 0.0  # the labels', of the target that has the least
    bands: int = 3
    eight_bit: bool = True
    video_length: int | None = None
    harmless: list[str] | None = None  # of the augmentations


class Recipe(NamedTuple):
    config: Config
    origins: dict[str, str]  # preset, data, user or method


def inapplicable(settings: Mapping[str, Any], kind: Kind) -> dict[str, str]:
    """The settings that would do nothing, each with the reason."""
    name = settings.get("method", Config.method)
    method = method_class(name)
    unread = [entry.name for entry in fields(MethodOptions)][1:-1]
    if not method.unlabeled_views:
        unread += UNLABELED
    if "strong" not in method.unlabeled_views and not settings.get("strong_labels"):
        unread.append("strong_augment")
    reasons = {n: f"{name} does not use it" for n in unread if n not in method.reads}
    if kind != "video":
        reasons |= dict.fromkeys(FOR_VIDEO, "it is for video")
    if kind == "table":
        reasons |= dict.fromkeys(FOR_FILES, "it is for images and video")
    asked = {
        n: why for n, why in reasons.items() if settings.get(n) and settings[n] != DEFAULTS.get(n)
    }
    fixed = {n: value for n, value in method.preset.items() if settings.get(n, value) != value}
    return asked | {n: f"{name} is defined by {n}={value}" for n, value in fixed.items()}


def _makes_bulk_labels(requested: Mapping[str, Any], kind: Kind, preset: Settings) -> bool:
    is_possible = kind == "image" and issubclass(method_class(requested["method"]), UCVME)
    if "pseudo_labels" in requested:
        if requested["pseudo_labels"] == "bulk" and not is_possible:
            raise UserError("--pseudo-labels bulk is for UCVME on images. Use fast or sampled.")
        return requested["pseudo_labels"] == "bulk"
    is_measured = "adapter_rank" in preset or is_resnet(preset["encoder"])
    return is_possible and is_measured and requested.get("pretrained", True)


def _from_data(settings: Settings, facts: Facts) -> Settings:
    found: Settings = {}
    if facts.has_validation and settings["method"] != presets.ENSEMBLE:
        found["folds"] = 0
    if facts.has_columns and settings["method"] != presets.ENSEMBLE:
        found["folds"] = 3
    if facts.bands != 3:  # ImageNet's stem confounds more bands
        found["frozen_stages"] = 0
    if facts.bands != 3 or not facts.eight_bit:
        found["pixel_statistics"] = "data"
    if facts.video_length:
        found["frames"] = frames = min(settings["frames"], facts.video_length)
        found["frame_step"] = presets.clip(facts.video_length // frames, 1, settings["frame_step"])
    if facts.harmless is not None:
        for view in ("augment", "strong_augment"):
            found[view] = {a: s for a, s in settings[view].items() if a in facts.harmless}
        if "erase" not in facts.harmless:  # dropping patches hides parts of a picture too
            found["token_drop"] = 0.0
    return found


def _derived(
    settings: Settings, preset: Settings, requested: Mapping[str, Any], labels: int
) -> Settings:
    """The preset's values that follow from others."""
    derived: Settings = {"unlabeled_batch": preset.get("unlabeled_batch", settings["batch"])}
    if "lr" in requested:
        derived["head_lr"] = preset["head_lr"] * settings["lr"] / preset["lr"]
    if settings["epochs"] and "steps" not in requested:
        shown = labels * settings["epoch_passes"]
        derived["steps"] = settings["epochs"] * max(shown // settings["batch"], 1)
    return derived | presets.for_scoring(settings | derived | dict(requested))


def is_assembled(requested: Mapping[str, Any]) -> bool:
    """Whether the run is of several models: no flag may then describe one network alone."""
    own = sorted(requested.keys() - members.SHARED - {"method"})
    if requested.get("effort") == "quick":
        training = requested.keys() & {"steps", "augment", "strong_augment"}
        own = sorted({*own, *training} - {entry.name for entry in fields(EncoderOptions)})
        own += ["method"] * (requested.get("method", presets.ENSEMBLE) != presets.ENSEMBLE)
        _refuse(dict.fromkeys(own, "--effort quick trains no network"))
        return True
    if requested.get("method") == presets.ENSEMBLE:
        _refuse(dict.fromkeys(own, "it is for one network, not an ensemble"))
        return True
    return not own and "method" not in requested and requested.get("folds") != 0


def _refuse(reasons: Mapping[str, str]) -> None:
    for name, reason in reasons.items():
        raise UserError(f"--{name.replace('_', '-')} cannot apply: {reason}. Leave it out.")


def resolve(requested: Mapping[str, Any], facts: Facts, member: Settings | None = None) -> Recipe:
    """`member` is the preset of one model of an ensemble."""
    if member is None:
        if is_assembled(requested):
            member = members.for_ensemble(
                facts.kind, requested.get("effort"), facts.video_length, facts.on_gpu
            )
        if requested.get("folds") == 0 and (member or facts.has_columns):
            _refuse({"folds 0": "the models are weighed on folds"})
        _refuse(inapplicable({**requested, "method": "ucvme"} if member else requested, facts.kind))
    named = {"method": Config.method, **(member or {}), **requested}
    preset = presets.for_network(named, facts.kind, facts.labels, facts.on_gpu)
    fixed: Settings = {}
    if member is None:
        method = method_class(named["method"])
        if _makes_bulk_labels(named, facts.kind, preset):
            preset |= presets.for_bulk(preset)
        preset, fixed = preset | method.defaults, method.preset
        if method.options:
            fixed = fixed | {"options": method.options | (requested.get("options") or {})}
    preset = DEFAULTS | preset | (member or {})
    chosen = preset | dict(requested)
    data = {n: value for n, value in _from_data(chosen, facts).items() if value != preset[n]}
    preset |= _derived(chosen, preset, requested, facts.labels)
    layers = {"preset": preset, "data": data, "user": requested, "method": fixed}
    origins = {name: origin for origin, layer in layers.items() for name in layer}
    return Recipe(
        Config(**{name: layers[origin][name] for name, origin in origins.items()}), origins
    )
