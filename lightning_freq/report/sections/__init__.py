"""The sections of a report, one for each family of conditions.

Every subclass of `base.Section` in a file of this folder is found by itself.
"""

import inspect
import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module

from lightning_freq.report.sections.base import Section
from lightning_freq.results.run import Run


def sections_for(runs: Sequence[Run]) -> list[Section]:
    """The sections in this folder, and a general one for each of the runs' other families."""
    sections = list(_defined())
    taken = {family for section in sections for family in section.families}
    families = dict.fromkeys(family for run in runs for family in run.results["family"])
    sections += [Section(family) for family in families if family not in taken]
    return sorted(sections, key=lambda section: section.order)


def listed_families(run: Run) -> list[str]:
    """The families whose conditions are few enough for other tables to list."""
    sections = [section for section in sections_for([run]) if section.listed]
    return [family for section in sections for family in section.families]


@cache
def _defined() -> list[Section]:
    found = []
    for file in pkgutil.iter_modules(__path__):
        module = import_module(f"{__name__}.{file.name}")
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if issubclass(kind, Section) and kind.families and kind.__module__ == module.__name__:
                found.append(kind())
    return found
