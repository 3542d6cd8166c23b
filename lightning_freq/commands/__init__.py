"""The wiring of `train`, `eval` and the other commands, on one process or many."""
