"""These files set up a machine, or a cluster of them."""
