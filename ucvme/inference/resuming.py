"""Whether the run in a folder is the one that is now asked for."""

import hashlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ucvme.datasets.features import FeatureSource
from ucvme.datasets.samples import Samples
from ucvme.datasets.source import Source
from ucvme.errors import UserError, listing
from ucvme.inference.run_folder import RunRecord


def data_digest(samples: Samples, source: Source) -> str:
    """Of all that training reads, so that a resumption with other data is noticed."""
    used, columns = samples.split != "test", samples.columns
    arrays = (source.digests, samples.targets, samples.split == "val", samples.groups)
    # Spelled as format 1 spelled it, which had the first six roles.
    roles = [f.name for n, f in enumerate(fields(columns)) if n < 6 or f.name in columns.roles]
    spelled = ", ".join(f"{role}={getattr(columns, role)!r}" for role in roles)
    digest = hashlib.sha256(f"Columns({spelled})".encode())
    has_columns = samples.paths and samples.features
    beside = FeatureSource(samples.table, samples.features).digests if has_columns else None
    for array in (*arrays, samples.variance, samples.propensity, beside):
        digest.update(b"" if array is None else np.ascontiguousarray(array[used]).tobytes())
    return digest.hexdigest()


def check_same_settings(earlier: RunRecord, requested: dict[str, Any], out: Path) -> None:
    before = earlier.requested
    changed = [
        name
        for name in sorted(before.keys() | requested.keys())
        if name not in requested or requested[name] != getattr(earlier.config, name)
        if requested.get(name) != before.get(name)
    ]
    if changed:
        raise UserError(f"{out} holds a run with another {listing(changed)}. Choose a new --out.")
    if not (earlier.finished or earlier.facts) and earlier.config.pseudo_labels == "bulk":
        raise UserError(
            f"{out} was interrupted in format 1, whose two rounds share one checkpoint. Finish it "
            "with the ucvme that started it, or choose a new --out."
        )
