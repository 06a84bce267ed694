"""Publishes every outbox that `outbox.tables` matches, with a fixed number of threads and connections."""
