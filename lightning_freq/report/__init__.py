"""Results for people: findings, tables, charts and pages."""
