"""What runs a daemon: its loops, their supervisor, HTTP, logs and metrics."""
