"""Wire formats: how an event is written to a record, and read from one."""
