"""The runtime: the driver, where workers run, and what the user sees. Only it imports Ray."""
