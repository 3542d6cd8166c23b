"""Verdicts on the paper's claims, each from a test with a control. See docs/verdicts.md."""
