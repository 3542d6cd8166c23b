"""Data that a user holds in Python: arrays, data sets and loaders."""
