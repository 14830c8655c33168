"""A grid trains every combination of some settings' values, as many at once as the machines
hold."""
