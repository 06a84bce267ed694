"""A small shop on SQLAlchemy. README.md walks through it."""
