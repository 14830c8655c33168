"""Every algorithm builds on these parts."""
