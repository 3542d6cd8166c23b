"""Which runs a study needs, and which figures it draws."""
