"""What is on disk: the run folder, checkpoints, records and metrics."""
