"""Other libraries, each timed in a process and an environment without Playfield."""
