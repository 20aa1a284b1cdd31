"""Errors that a user can act on. The command line prints them without a traceback."""

from collections.abc import Sequence
from importlib import import_module
from os import PathLike
from types import ModuleType


class UserError(ValueError):
    """Bad input or settings. The message names the cause and the remedy."""


def listing(items: Sequence[object], most: int = 10) -> str:
    """Join the first few items for a message, and count the rest."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def require(name: str, value: object, types: type | tuple[type, ...], wanted: str) -> None:
    """Refuse a Python argument of the wrong type."""
    if not isinstance(value, types) or isinstance(value, bool):
        raise UserError(f"{name} must be {wanted}, not {type(value).__name__}.")


def require_paths(**paths: object) -> None:
    for name, path in paths.items():
        require(name, path, (str, PathLike, type(None)), "a path")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


class MissingExtra(UserError):
    """The input may be sound, but the library that reads it is not installed."""

    @classmethod
    def of(cls, module: str, extra: str) -> "MissingExtra":
        return cls(f'This needs {module}. In your clone of ucvme, run: pip install ".[{extra}]"')


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError:
        raise MissingExtra.of(module, extra) from None


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal, after saving."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
