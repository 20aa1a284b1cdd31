"""The methods, one file each. `register` is all that a new one needs, here or in your script."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING

from ucvme.errors import UserError

if TYPE_CHECKING:  # the command line reads `options` from this package, and must not load torch
    from ucvme.methods.base import Method

_REGISTERED: dict[str, "type[Method]"] = {}


def register[M: type[Method]](name: str) -> Callable[[M], M]:
    def add(method: M) -> M:
        _REGISTERED[name] = method
        return method

    return add


def all_methods() -> dict[str, "type[Method]"]:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return dict(sorted(_REGISTERED.items(), key=lambda entry: (entry[0] != "ucvme", entry[0])))


def method_class(name: str) -> "type[Method]":
    if name not in (known := all_methods()):
        raise UserError(
            f"Unknown method {name!r}. Choose from {', '.join(known)}, or import your own first."
        )
    return known[name]
