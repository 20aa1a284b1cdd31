"""The pieces of a page. Every text goes through `escape` here."""

import base64
import io
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE = """
body {font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 56rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word}
h1 {font-size: 1.6rem} h2 {font-size: 1.2rem; margin: 2rem 0 .4rem; break-after: avoid}
.lead {font-size: 1.15rem; border-left: 4px solid #0072b2; padding-left: .8rem}
.figures {display: grid; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)); gap: 1.5rem}
@media (min-width: 40rem), print {.figures {grid-template-columns: 1fr 1fr}}
figure {margin: 0; break-inside: avoid} img {width: 100%}
figcaption {font-size: .875rem; color: #555}
.table {overflow-x: auto; margin: .5rem 0 1rem}
table {border-collapse: collapse; font-variant-numeric: tabular-nums; min-width: 60%}
tr {break-inside: avoid}
th, td {padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #ddd}
th {vertical-align: bottom} td {vertical-align: top}
tr > :first-child {text-align: left; padding-left: 0}
td:first-child, .settings td {overflow-wrap: anywhere} td:first-child {min-width: 5.5em}
@media (max-width: 30rem) {table {font-size: .8rem; width: 100%} th, td {padding: .25rem}}
@media print {body {font-size: 10pt; margin: 0; max-width: none} .table {overflow: visible}}
"""


def page(title: str, parts: Iterable[str]) -> str:
    head = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
    )
    titles = element("title", title) + element("h1", title)
    return "\n".join([head, f"<style>{STYLE}</style>", titles, *parts])


def element(tag: str, text: object, style: str = "") -> str:
    opening = f'{tag} class="{style}"' if style else tag
    return f"<{opening}>{escape(str(text))}</{tag}>"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(element("th", heading) for heading in headings)
    body = "".join(f"<tr>{''.join(element('td', cell) for cell in row)}</tr>\n" for row in rows)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def figures(drawings: dict[str, Callable[[Axes], None]]) -> str:
    """By their captions. Each is a picture of its own, so that a narrow screen can stack them."""
    parts = []
    for caption, draw in drawings.items():
        figure, buffer = Figure((4.4, 3.4), layout="constrained"), io.BytesIO()
        draw(axes := figure.subplots())
        figure.savefig(buffer, format="png", dpi=170)
        data, title = base64.b64encode(buffer.getvalue()).decode(), axes.get_title("left")
        image = f'<img alt="{escape(title)}" src="data:image/png;base64,{data}">'
        parts.append(f"<figure>{image}{element('figcaption', caption)}</figure>")
    return f'<div class="figures">{"".join(parts)}</div>'


@dataclass(frozen=True)
class Digits:
    """Writes numbers and ranges to the third digit of a typical error."""

    error: float

    def __call__(self, value: float | Sequence[float] | None) -> str:
        if isinstance(value, Sequence):
            return "–" if any(map(math.isnan, value)) else "\u00a0to\u00a0".join(map(self, value))
        if value is None or math.isnan(value):
            return "–"
        places = 2 - math.floor(math.log10(self.error or 1))
        text = f"{value:.3g}" if places > 6 else f"{value:z,.{max(places, 0)}f}"
        return text.replace("-", "−")

    def with_interval(self, scores: dict[str, Any], key: str) -> str:
        interval = scores.get(f"{key}_interval")
        return self(scores.get(key)) + (f" ({self(interval)})" if interval else "")


def share(value: float | None) -> str:
    return "–" if value is None else f"{value:.0%}"
