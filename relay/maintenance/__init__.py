"""A daemon's loops that only tidy and watch."""
