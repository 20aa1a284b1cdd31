"""All settings together. Each part defines its own, in a module that loads no torch."""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral
from typing import Any, Literal

from jsonargparse import SUPPRESS, ArgumentError, ArgumentParser

from ucvme.datasets.options import InputOptions, SplitOptions
from ucvme.errors import UserError, require
from ucvme.methods.options import MethodOptions
from ucvme.models.options import EncoderOptions
from ucvme.predictors.options import PredictionOptions
from ucvme.setting import AUGMENTATIONS, setting
from ucvme.training.options import Machine, Schedule


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The roles of a table's columns."""

    target: list[str] = setting("Column(s) to predict. An empty cell marks an unlabelled row.")
    input: str | None = setting("Column of image or video paths.", None)
    group: str | None = setting("Column whose values (patients) stay within one split.", None)
    variance: list[str] | None = setting("Column(s) of known label variance, by target.", None)
    propensity: str | None = setting("Column with the chance that a row was labelled.", None)
    ignore: list[str] | None = setting("Columns that are not to be used.", None)
    features: list[str] | None = setting("The only columns of features, also beside files.", None)
    categorical: list[str] | None = setting("Features whose values are categories.", None)
    split_column: str | None = setting("Column of train, val and test, if several are.", None)
    # Filled in by `fit`: each column's role, and how a target's cells are written.
    meanings: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        """A list may be given as one name, and a data frame's column by its number."""
        for entry in fields(self):
            if entry.name == "meanings" or (given := getattr(self, entry.name)) is None:
                continue
            many = entry.type in (list[str], list[str] | None)
            is_list = many and isinstance(given, Collection) and not isinstance(given, str | dict)
            for name in (names := list(given) if is_list else [given]):
                require(entry.name, name, (str, Integral), "a column's name")
            names = [str(name) for name in names]
            if entry.name == "target":
                names = list(dict.fromkeys(names))
            object.__setattr__(self, entry.name, names if many else names[0])
        if not self.target:
            raise UserError("Name the column to predict, with --target.")

    @property
    def roles(self) -> dict[str, str | list[str]]:
        """The fields that name a column or several."""
        return {key: role for key, role in vars(self).items() if role and key != "meanings"}

    @property
    def named(self) -> list[str]:
        roles = self.roles.values()
        return [name for role in roles for name in (role if isinstance(role, list) else [role])]


@dataclass(frozen=True, kw_only=True)
class Config(
    Machine, PredictionOptions, SplitOptions, Schedule, InputOptions, EncoderOptions, MethodOptions
):
    """Settings. Those without a default here are chosen from the data."""

    effort: Literal["quick", "standard"] = setting(
        "quick fits the frozen models alone.", "standard"
    )

    def __post_init__(self) -> None:
        check_ranges(vars(self))


# These may differ between a run's start and its resumption.
MACHINE_SETTINGS = (
    "device",
    "checkpoint_activations",
    "compile",
    "cuda_graph",
    "save_seconds",
    "tensorboard",
)


def check_ranges(settings: Mapping[str, Any]) -> None:
    for entry in fields(Config):
        value, low, high = settings.get(entry.name), entry.metadata["low"], entry.metadata["high"]
        if isinstance(value, int | float) and not low <= value <= high:
            raise UserError(f"{entry.name} must be between {low:g} and {high:g}, not {value}.")
    for name, strength in [
        *settings.get("augment", {}).items(),
        *settings.get("strong_augment", {}).items(),
    ]:
        if name not in AUGMENTATIONS or not 0 <= strength <= 1:
            raise UserError(
                f"Cannot augment with {name}: {strength}. Give a strength from 0 to 1 for any of "
                f"{', '.join(AUGMENTATIONS)}."
            )
    if (bounds := settings.get("bounds")) and not (len(bounds) == 2 and bounds[0] < bounds[1]):
        raise UserError(f"bounds must be two numbers, the lower first, not {bounds}.")
    if settings.get("folds") == 1:
        raise UserError("folds must be 0 or at least 2.")


def add_flags(parser: ArgumentParser, definition: type) -> None:
    """One flag a field. A flag that is not given stays absent, so that the data can decide."""
    group = parser.add_argument_group((definition.__doc__ or "").rstrip("."))
    for entry in (entry for entry in fields(definition) if entry.metadata):
        shown = "" if entry.default in (MISSING, None) else f" Default: {entry.default}."
        many = entry.type in (list[str], list[str] | None)
        form: dict[str, Any] = {"action": "extend", "nargs": "+"} if many else {"type": entry.type}
        group.add_argument(
            "--" + entry.name.replace("_", "-"),
            help=entry.metadata["help"] + shown,
            default=SUPPRESS,
            **({"type": float, "nargs": 2} if entry.name == "bounds" else form),
        )


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown names, wrong types and values out of range."""
    parser = ArgumentParser(exit_on_error=False)
    add_flags(parser, Config)
    # A parameter grid hands over NumPy scalars.
    plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in settings.items()}
    if isinstance(plain.get("bounds"), tuple):
        plain["bounds"] = list(plain["bounds"])
    try:
        checked = parser.parse_object(plain).as_dict()
    except ArgumentError as error:
        raise UserError(f"Bad setting: {' '.join(str(error).split())}") from None
    check_ranges(checked)
    return checked
