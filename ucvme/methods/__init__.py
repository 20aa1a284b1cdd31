"""The methods, one file each. A new one needs its line here and nothing else."""

from importlib import import_module

from ucvme.errors import UserError
from ucvme.methods.base import Method

METHODS = {
    "ucvme": "ucvme:UCVME",
    "baseline": "ucvme:Baseline",
    "baseline+consistency": "ucvme:BaselineWithConsistency",
    "baseline+ensembling": "ucvme:BaselineWithEnsembling",
    "supervised": "supervised:Supervised",
    "rndb": "rndb:RandomBins",
    "mean_teacher": "mean_teacher:MeanTeacher",
    "temporal_ensembling": "temporal_ensembling:TemporalEnsembling",
    "pseudo_label": "pseudo_label:PseudoLabel",
    "coreg": "coreg:CoReg",
    "tnnr": "tnnr:TNNR",
    "ssdpkl": "ssdpkl:SSDPKL",
    "rankup": "rankup:RankUp",
}


def method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise UserError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    module, _, attribute = METHODS[name].partition(":")
    return getattr(import_module(f"ucvme.methods.{module}"), attribute)
