"""A grid trains every env with every seed, as many at once as the machines hold."""
