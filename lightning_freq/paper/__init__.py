"""The tables and figures of published experiments."""
