"""Data as it is stored. `opening.py` chooses the source for a path."""
