"""Turning a checkpoint of the UCVME authors' code (xmed-lab/UCVME) into a run folder."""

import logging
import math
import pickle
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ucvme.config import Columns, checked_settings
from ucvme.datasets.examples import TargetScaling
from ucvme.datasets.source import DECODING, InputSpec
from ucvme.errors import UserError, listing
from ucvme.inference.calibration import Calibration
from ucvme.inference.run_folder import RunRecord, claimed, earlier_record, write_weights
from ucvme.methods.base import Task
from ucvme.predictors.base import Workshop
from ucvme.predictors.network import Network
from ucvme.recipes.resolve import Facts, resolve
from ucvme.weights import Weights

NETWORKS = ("state_dict", "state_dict_1")
SETTINGS = {
    "method": "ucvme",
    "pretrained": False,
    "frozen_stages": 0,
    "dropout": 0.05,
    "dropout_stages": 3,
    "pseudo_labels": "sampled",
    "pixel_statistics": "data",
    "flip_average": False,
    "folds": 0,
}
LATER_NAMES = {f"layer{n + 1}": f"encoder.stages.{n}" for n in (1, 2, 3)}
LATER_NAMES |= {"fc_m": "heads.0", "fc_v": "heads.1"}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """One of the paper's two networks, and what a checkpoint of it leaves unsaid."""

    target: str
    first_stage: dict[str, int]  # their modules, by their place in ours
    inputs: InputSpec
    settings: dict[str, Any]


AGE = Layout(
    "age",
    {"conv1": 0, "bn1": 1, "layer1": 4},
    # Of all the split's training faces. The authors' code draws 128 of them anew in each run.
    InputSpec("image", (3, 200, 200), [0.5754, 0.4380, 0.3720], [0.2625, 0.2312, 0.2247]),
    {"encoder": "resnet50", "size": 200, "likelihood": "gaussian"}
    | {"target_center": 35, "target_scale": 11},
)
LVEF = Layout(
    "EF",
    {"stem": 0, "layer1": 1},
    # The statistics that go with EchoNet-Dynamic's own models.
    InputSpec(
        "video", (3, 32, 112, 112), [0.1323, 0.1329, 0.1340], [0.2007, 0.2014, 0.2026], frame_step=2
    ),
    {"encoder": "r2plus1d_18", "size": 112, "frames": 32, "frame_step": 2, "likelihood": "damped"}
    | {"target_center": 0, "target_scale": 1},
)


class _Unread:
    """Stands in for NumPy's generator state and scores, so that none of NumPy's code runs."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def _read_networks(file: Path) -> list[Weights]:
    names = ["numpy.ndarray", "numpy.dtype"]
    for core in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        names += [f"{core}.multiarray._reconstruct", f"{core}.multiarray.scalar"]
    if not file.is_file():
        raise UserError(f"{file} is not a file. Give the authors' best.pt.")
    try:
        with torch.serialization.safe_globals([(_Unread, name) for name in names]):
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{file} holds more than tensors and plain data, and opening it could run code. Ask "
            f"its maker for a file with {' and '.join(NETWORKS)} alone."
        ) from None
    except Exception:  # a damaged archive or pickle raises many unrelated types
        raise UserError(f"{file} is cut off, or is no PyTorch checkpoint. Get it again.") from None
    states: list[Any] = [saved.get(name) if isinstance(saved, dict) else None for name in NETWORKS]
    if not all(isinstance(state, dict) for state in states):
        raise UserError(f"{file} is not the UCVME authors': it lacks {' or '.join(NETWORKS)}.")
    return [{str(k).removeprefix("module."): x for k, x in state.items()} for state in states]


def _load(network: nn.Module, theirs: Weights, layout: Layout, file: Path) -> None:
    names = {name: f"encoder.stages.0.{at}" for name, at in layout.first_stage.items()}
    ours, weights, unfit = network.state_dict(), {}, []
    for key, x in theirs.items():
        module, _, rest = key.partition(".")
        name = f"{(names | LATER_NAMES).get(module)}.{rest}"
        is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_meta
        if name in ours and is_dense and x.shape == ours[name].shape and x.isfinite().all():
            weights[name] = x.flip(1) if key == "conv1.weight" else x  # their faces were BGR
        elif module != "fc":  # torchvision's classifier, which no prediction passes through
            unfit.append(key)
    if unfit := unfit or [name for name in ours if name not in weights]:
        raise UserError(
            f"{file} is not the authors' ResNet-50 or R(2+1)D-18. Missing, unknown, of another "
            f"shape or not finite: {listing(unfit, 3)}."
        )
    network.load_state_dict(weights)


def _per_band(name: str, given: Sequence[float] | None, usual: list[float]) -> list[float]:
    if given is None:
        return usual
    if len(given) != 3 or not all(0 < value <= 1 for value in given):
        raise UserError(f"{name} must be three numbers (red, green, blue), with white at 1.")
    return [float(value) for value in given]


def import_checkpoint(
    file: Path,
    out: Path,
    target: str | None = None,
    pixel_mean: list[float] | None = None,
    pixel_deviation: list[float] | None = None,
    target_center: float | None = None,
    target_scale: float | None = None,
) -> None:
    """Save a checkpoint of the UCVME authors' code as a run that predict and evaluate open.

    Args:
        file: Their best.pt or checkpoint.pt.
        out: The new run folder.
        target: The column that evaluate scores. Unset: age, or EF for video.
        pixel_mean: Red, green and blue, with white at 1. Unset: UTKFace's, or EchoNet's.
        pixel_deviation: Likewise.
        target_center: The networks give (y - center) / scale. Unset: 35, or 0 for video.
        target_scale: Unset: 11, or 1 for video.
    """
    file, out = Path(file), Path(out)
    states = _read_networks(file)
    layout = LVEF if "stem.0.weight" in states[0] else AGE
    spec = replace(
        layout.inputs,
        mean=_per_band("pixel_mean", pixel_mean, layout.inputs.mean),
        deviation=_per_band("pixel_deviation", pixel_deviation, layout.inputs.deviation),
        decoding=DECODING,
        aspect=1.0,
        white=255,
        eight_bit=True,
    )
    scaling = {"target_center": target_center, "target_scale": target_scale}
    given = {name: value for name, value in scaling.items() if value is not None}
    settings, facts = checked_settings(SETTINGS | layout.settings | given), Facts(spec.kind, 0)
    center, scale = (float(settings[name]) for name in scaling)
    if not math.isfinite(center + scale):
        raise UserError("target_center and target_scale must be finite.")
    config, origins = resolve(settings, facts)
    predictor = Network(settings=asdict(config), task=asdict(Task([0.0], [0.0], 0)))
    with torch.random.fork_rng(devices=[]):
        networks: Any = predictor.build(Workshop(spec, load_pretrained=False)).method.networks
    for network, state in zip(networks, states, strict=True):
        _load(network, state, layout, file)
    record = RunRecord(
        requested=settings,
        data_digest="",
        config=config,
        origins=origins,
        facts=asdict(facts),
        columns=Columns(target=[target or layout.target], input=spec.kind),
        inputs=spec,
        scaling=TargetScaling([center], [scale]),
        rows=dict.fromkeys(("labeled", "unlabeled", "selection", "calibration", "test"), 0),
        predictor=predictor.describe(),
        calibration=[Calibration(gain=1.0, scores=[], weights=[])],
        result={"imported_from": file.name},
    )
    earlier_record(out)  # refuses a folder of other files, before a lock is put in it
    with claimed(out):
        if earlier_record(out):
            raise UserError(f"{out} already holds a run. Choose a new --out.")
        write_weights(out, predictor)
        record.write(out)
    log.info(
        "Saved %s as %s. A checkpoint has no calibration rows, so the run gives no intervals, and "
        "its std is the networks' own, unchecked.",
        file.name,
        out,
    )
