"""A run reports its settings, its progress and its use of time through these modules."""
