"""Statistics, tables, figures and dashboards, all computed from records."""
