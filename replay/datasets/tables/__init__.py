"""These tables make a learner's batches from a dataset."""
