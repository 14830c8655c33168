"""The command line parses flags, calls the Python API and prints the results."""
