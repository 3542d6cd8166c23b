"""How `BandEvaluation` follows a Trainer's own validation: its images, step and weights."""
