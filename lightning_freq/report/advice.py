"""TEMPORARY: until the last user has moved."""
# ruff: noqa

from lightning_freq.report.findings import run_warnings
from lightning_freq.report.sections.attacks import upper_bound
