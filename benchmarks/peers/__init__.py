"""Each of these other libraries is timed in a process and an environment without Playfield."""
