"""PostgreSQL: connections, named queries, the catalog and migrations."""
