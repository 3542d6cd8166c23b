"""TEMPORARY: until the last user has moved."""
# ruff: noqa

from lightning_freq.report.result import Result, load_run

open_run = Result.open
