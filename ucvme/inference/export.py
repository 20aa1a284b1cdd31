"""ONNX export, with the scaling and the calibrated intervals inside the graph."""

import contextlib
import io
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ucvme.datasets.batches import Standardize
from ucvme.datasets.features import encode_features, raw_names
from ucvme.errors import import_extra
from ucvme.files import atomic
from ucvme.inference.model import Model
from ucvme.inference.outputs import forward

OUTPUTS = ("prediction", "std", "lower", "upper")


class Standalone(nn.Module):
    """From float32 inputs (pixels in 0..1, or a table's columns) to [batch, targets] outputs."""

    def __init__(self, model: Model, coverage: float | None) -> None:
        super().__init__()
        self.method, self.spec = model.method, model.record.inputs
        self.standardize = Standardize(self.spec)
        scaling, gains = model.record.scaling, [c.gain for c in model.record.calibration]
        gains = np.multiply(gains, scaling.scale if self.method.has_variance else 1).tolist()
        self.constants = torch.tensor(
            [scaling.center, scaling.scale, gains, model.half_widths(coverage)]
        )

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.spec.kind == "table":
            x = encode_features(x, self.spec.features)
        mean, aleatoric, epistemic = forward(self.method, self.standardize(x))
        center, scale, gain, half_width = self.constants
        own = (aleatoric + epistemic).sqrt() if self.method.has_variance else torch.ones_like(mean)
        prediction, std = center + scale * mean, gain * own
        return prediction, std, prediction - half_width * std, prediction + half_width * std


def export_onnx(model: Model, path: Path, coverage: float | None = None) -> None:
    import_extra("onnxscript", "onnx")
    spec = model.record.inputs
    names = raw_names(spec.features)
    example = torch.zeros(2, *([len(names)] if names else spec.shape))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        program = torch.onnx.export(
            Standalone(model, coverage).eval(),
            (example,),
            input_names=["input"],
            output_names=OUTPUTS,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["columns"] = "\n".join(names)
    with atomic(path) as scratch:
        program.save(scratch, external_data=False)
