"""A page of figures: written as one offline HTML file, shown in a notebook, or exported."""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import altair as alt
import jinja2
import pandas as pd
import vl_convert
from PIL import Image

from lightning_freq.errors import InputError
from lightning_freq.report.charts import Chart, specification
from lightning_freq.report.pictures import png_bytes
from lightning_freq.report.tables import is_numeric, to_latex
from lightning_freq.store.files import replacing, write_text
from lightning_freq.store.tables import write_csv

_VEGA_LITE = ".".join(alt.VEGALITE_VERSION.split(".")[:2])
_PRINT_DPI, _HEADLINES = 300, 3
# A full stop within quotes, as in the class "St. Bernard", ends no sentence.
_FIRST_SENTENCE = re.compile(r'(?:"[^"]*"|“[^”]*”|[^"“])*?(?<=[^\s.])\.(?= [A-Z"])')
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)


@dataclass(frozen=True)
class Finding:
    text: str
    figure: str
    """The name of the figure that shows it, if any."""
    topic: str
    """What it is about, such as "attack". A study gives each topic for one group of runs only."""
    is_caveat: bool = False
    """Whether it only qualifies other findings, and so never opens a page."""

    def __str__(self) -> str:
        return self.text

    @property
    def headline(self) -> str:
        """Its first sentence."""
        first = _FIRST_SENTENCE.match(self.text)
        return first[0] if first else self.text


@dataclass(frozen=True, eq=False, repr=False)
class Figure:
    """A chart with the numbers behind it, a picture, or else a table. With none, just its words."""

    name: str
    title: str
    caption: str
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    chart: Chart = None
    picture: Image.Image | None = None
    numbers: pd.DataFrame | None = None
    """What CSV files hold, where `table` is formatted for reading."""
    finding: str = ""
    """A sentence with which a study's report leads the reader to this figure."""
    is_aside: bool = False
    """Whether it is drawn for every run, asked for or not. Such a chart opens a page only if there
    is no other."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a chart as .pdf, .svg or .png, a table as .tex, or their numbers as .csv."""
        file = Path(path).expanduser()
        suffix = file.suffix.lower()
        if suffix not in self.suffixes:
            raise InputError(f'"{file}": expected a name that ends in {", ".join(self.suffixes)}.')
        if suffix == ".csv":
            write_csv(self.table if self.numbers is None else self.numbers, file)
        elif suffix == ".tex":
            write_text(file, to_latex(self.table))
        else:
            content = _drawn(self.chart, suffix)
            with replacing(file) as opened:
                opened.write(content)
        return file

    @property
    def suffixes(self) -> list[str]:
        return [".csv", ".tex"] if self.chart is None else [".csv", ".pdf", ".svg", ".png"]

    def __repr__(self) -> str:
        return f"<Figure {self.name}: {self.title}>"

    def _repr_html_(self) -> str:
        return Page("", {}, [], [self]).for_notebook()


@dataclass(frozen=True)
class Page:
    title: str
    facts: Mapping[str, str]
    warnings: Sequence[str]
    figures: Sequence[Figure]
    findings: Sequence[Finding] = ()

    @property
    def headlines(self) -> list[str]:
        """The sentences of the first screen."""
        return [one.headline for one in self.findings if not one.is_caveat][:_HEADLINES]

    @property
    def main(self) -> Figure | None:
        """The chart of the first screen."""
        drawn = [figure for figure in self.figures if figure.chart is not None]
        return min(drawn, key=lambda figure: figure.is_aside, default=None)

    def write(self, path: Path) -> None:
        write_text(path, self._html("page.html", still=False, vega=_vega_script()))

    def for_notebook(self) -> str:
        """HTML without scripts, which shows offline and in a notebook that is not trusted."""
        return self._html("notebook.html", still=True)

    def _html(self, template: str, *, still: bool, **more: str) -> str:
        main = self.main
        return _TEMPLATES.get_template(template).render(
            page=self,
            main=main and _view(main, still=still),
            figures=[_view(figure, still=still) for figure in self.figures if figure is not main],
            **more,
        )

    def export(self, folder: Path) -> None:
        """Each chart as PDF, SVG and PNG, each table as LaTeX, and the numbers of both as CSV."""
        for figure in self.figures:
            for suffix in figure.suffixes if len(figure.table) else ():
                figure.save(folder / f"{figure.name}{suffix}")


def to_png(chart: Chart, dpi: int) -> bytes:
    return vl_convert.vegalite_to_png(specification(chart), _VEGA_LITE, ppi=dpi)


def _drawn(chart: Chart, suffix: str) -> bytes:
    if suffix == ".png":
        return to_png(chart, _PRINT_DPI)
    if suffix == ".pdf":
        return vl_convert.vegalite_to_pdf(specification(chart), _VEGA_LITE)
    return vl_convert.vegalite_to_svg(specification(chart), _VEGA_LITE).encode()


@cache
def _vega_script() -> str:
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;", _VEGA_LITE)


def _view(figure: Figure, *, still: bool) -> dict[str, Any]:
    view: dict[str, Any] = {"name": figure.name, "title": figure.title, "caption": figure.caption}
    if figure.chart is not None and still:
        view["picture"] = data_url("svg+xml", _drawn(figure.chart, ".svg"))
    elif figure.chart is not None:
        view["chart"] = specification(figure.chart)
    elif figure.picture is not None:
        view["picture"] = data_url("png", png_bytes(figure.picture))
    elif len(table := figure.table) > 0:
        view["columns"] = [(name, is_numeric(table[name])) for name in table]
        view["rows"] = table.astype(str).to_numpy().tolist()
    return view


def data_url(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
