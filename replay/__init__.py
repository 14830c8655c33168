"""Experience: its format, its compression, and the tables that store it."""
