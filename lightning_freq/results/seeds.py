"""TEMPORARY: until the last user has moved."""
# ruff: noqa

from lightning_freq.report.findings import what_intervals_cover
from lightning_freq.report.sections.base import seed_by_seed
from lightning_freq.results.run import each_seed, pooled
