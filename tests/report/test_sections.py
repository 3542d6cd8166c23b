import sys
from pathlib import Path

import pandas as pd
import pytest

from lightning_freq.report import sections
from lightning_freq.report.report import side_by_side
from tests.results.made_up import first, rows, run

SECTION = """
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections.base import Section


class Fog(Section):
    families = ("fog",)
    listed = False

    def tables(self, runs):
        yield Figure("fog", "In fog", "", self.rows(runs)[["variant"]])

    def findings(self, run):
        yield Finding("Fog hurts.", "fog", "fog")

    def comparison_findings(self, runs):
        yield Finding(f"Fog hurts all {len(runs)}.", "fog", "fog")

    def metrics(self, run):
        return {"fog/mean": run.of_family("fog")["top1"].mean()}

    def files(self, run):
        return {"fog.csv": run.of_family("fog")[["top1"]]}
"""


@pytest.fixture
def fog(monkeypatch):
    """As if one more file lay in the folder of the sections."""
    Path("fog.py").write_text(SECTION)
    monkeypatch.setattr(sections, "__path__", [*sections.__path__, str(Path.cwd())])
    monkeypatch.setattr(sections, "_defined", sections._defined.__wrapped__)
    yield
    del sys.modules[f"{sections.__name__}.fog"]


def test_one_new_file_brings_all_that_is_shown_of_a_family(fog, capsys):
    found = run(rows(first(180)), rows(first(50), attack="fog", family="fog", variant="thick"))
    assert "Fog hurts." in found.findings()
    assert {k: v for k, v in found.metrics().items() if "fog" in k} == {"fog/mean": 0.25}
    found.print_tables()
    assert "thick" in capsys.readouterr().out
    folder = found.save("run")
    assert pd.read_csv(folder / "fog.csv")["top1"].tolist() == [0.25]
    assert "In fog" in (folder / "report.html").read_text()
    assert set(found.classes["family"]) == {"clean"}
    (_, compared), findings = side_by_side([found, found.named("other")])
    assert set(compared.numbers["family"]) == {"clean"}
    assert "Fog hurts all 2." in map(str, findings)
