"""Which rows of an outbox are unpublished."""
