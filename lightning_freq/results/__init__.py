"""Tables and statistics, all computed from records."""
