"""TEMPORARY: until the last user has moved."""
# ruff: noqa

from lightning_freq.report.result import Result


def named_metrics(records, results):
    return Result(records).metrics()
