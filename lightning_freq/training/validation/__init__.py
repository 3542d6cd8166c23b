"""How `BandEvaluation` follows a Trainer's own validation: its loop, step, weights and logs."""
