"""Every layer uses these helpers, so they live in the lowest one."""
