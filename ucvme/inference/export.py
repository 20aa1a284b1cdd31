"""ONNX export, with the scaling and the calibrated intervals inside the graph."""

import contextlib
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ucvme.datasets.batches import Standardize
from ucvme.datasets.features import encode_features, raw_names
from ucvme.errors import import_extra
from ucvme.files import atomic
from ucvme.inference.calibration import calibrated
from ucvme.inference.run_folder import RunRecord
from ucvme.predictors.base import Predictor

OUTPUTS = ("prediction", "std", "lower", "upper")
PIXELS = (
    "RGB or all bands, divided by white unless that is null. A picture whose width / height is "
    "aspect, or any if that is null, is resized to fill the square. Another is stretched by the "
    "same ratio, centred and padded."
)
CELLS = (
    "Raw numbers, with NaN for a gap. A category is its position in categories, or -1. "
    "A time is in days since 1970 (UTC)."
)


class Standalone(nn.Module):
    """From float32 inputs (pixels in 0..1, or a table's columns) to [batch, targets] outputs."""

    def __init__(self, predictor: Predictor, record: RunRecord, half_widths: list[float]) -> None:
        super().__init__()
        self.predictor, self.record, self.half_widths = predictor, record, half_widths
        self.standardize = Standardize(record.inputs)

    def forward(self, x: Tensor, columns: Tensor | None = None) -> tuple[Tensor, ...]:
        record, predictor = self.record, self.predictor
        if record.inputs.kind == "table":
            x = encode_features(x, record.inputs.features)
        beside = [] if columns is None else [encode_features(columns, record.inputs.features)]
        opinion = record.scaling.restore(predictor(self.standardize(x), *beside))
        outputs = calibrated(opinion, predictor.has_variance, record.calibration, self.half_widths)
        return tuple(outputs[name].float() for name in OUTPUTS)


def _metadata(record: RunRecord, shapes: dict[str, Any], coverage: float) -> dict[str, str]:
    """All that a caller needs beside the file. Each value is JSON, but for `columns`."""
    spec, kept = record.inputs, ("name", "categories", "style")
    axes = {"table": ["columns"], "image": ["bands", "height", "width"]}
    axes["video"] = ["bands", "frames", "height", "width"]
    layout = {
        name: {
            "axes": ["batch", *axes[spec.kind if name == "input" else "table"]],
            "shape": [None, *shape],
            "dtype": "float32",
        }
        for name, shape in shapes.items()
    }
    preprocessing: dict[str, Any] = {}
    if spec.kind != "table":
        preprocessing |= {"pixels": PIXELS, "white": spec.white, "aspect": spec.aspect}
        preprocessing["padding"] = spec.mean
    if spec.kind == "video":
        preprocessing |= {"fps": spec.fps, "frame_step": spec.frame_step}
    if spec.features:
        features = [{key: each[key] for key in kept if key in each} for each in spec.features]
        preprocessing |= {"cells": CELLS, "columns": features}
    facts = {
        "input_layout": layout,
        "preprocessing": preprocessing,
        "targets": record.columns.target,
        "coverage": coverage,
        "bounds": [each.bounds for each in record.calibration],
    }
    names = "\n".join(raw_names(spec.features))
    return {"columns": names} | {name: json.dumps(value) for name, value in facts.items()}


def export_onnx(whole: Standalone, path: Path, coverage: float) -> None:
    import_extra("onnxscript", "onnx")
    spec = whole.record.inputs
    names = raw_names(spec.features)
    shapes = {"input": (len(names),) if spec.kind == "table" else spec.shape}
    if names and spec.kind != "table":
        shapes["columns"] = (len(names),)
    batch = torch.export.Dim("batch")
    for talkative in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            whole.eval(),
            tuple(torch.zeros(2, *shape) for shape in shapes.values()),
            input_names=list(shapes),
            output_names=OUTPUTS,
            dynamic_shapes=tuple({0: batch} for _ in shapes),
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(_metadata(whole.record, shapes, coverage))
    with atomic(path) as scratch:
        program.save(scratch, external_data=False)
