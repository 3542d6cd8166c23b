"""From files to batches: sources, labels, the sampler and the LightningDataModule."""
