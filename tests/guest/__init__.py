"""Runs that need a whole machine: the unit under systemd, and a power cut under PostgreSQL."""
