"""TEMPORARY: until the last user has moved."""
# ruff: noqa

from lightning_freq.report.one_run import examples
from lightning_freq.report.sections.attacks import STAR_NOTE, attack_matrices, budget_curves
from lightning_freq.report.sections.bands import filtered_accuracy, gradient_curves, radius_curves
from lightning_freq.report.sections.heat_map import HeatMap
from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.run import stacked

heat_maps = HeatMap().figures
