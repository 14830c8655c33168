"""Workers run here, in this process or on Ray. No other folder imports Ray."""
