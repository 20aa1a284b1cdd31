"""Saving a table as Markdown and LaTeX, and a figure as PNG."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ucvme.files import atomic, write_text

LATEX_SIGNS = str.maketrans({"±": r"$\pm$", "²": "$^2$", "<": "$<$"})


def save_table(table: pd.DataFrame, path: Path, title: str, note: str) -> pd.DataFrame:
    """`path` has no suffix. Returns the table, for a notebook to show."""
    if table.empty:
        table = pd.DataFrame({"Result": ["not run"]})
    body = table.to_markdown(index=False, disable_numparse=True)
    write_text(path.with_suffix(".md"), f"# {title}\n\n{note}\n\n{body}\n")
    latex = table.to_latex(index=False, escape=True, caption=title)
    write_text(path.with_suffix(".tex"), latex.translate(LATEX_SIGNS))
    return table


def save_figure(figure: Figure, path: Path) -> Figure:
    with atomic(path.with_suffix(".png")) as scratch:
        figure.savefig(scratch, dpi=110, metadata={"Software": None})
    return figure
