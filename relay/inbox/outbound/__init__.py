"""Calls to the outside: a function or a webhook gets each event after it was stored, outside any transaction."""
