"""TEMPORARY: until the last user has moved."""
# ruff: noqa

from lightning_freq.report.sections.shortcuts import shortcut_table
