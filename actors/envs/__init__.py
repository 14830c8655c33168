"""Each kind of env is played here as a batch, behind one interface."""
