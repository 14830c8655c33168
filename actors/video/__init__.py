"""Episodes are filmed, or shown in a window."""
