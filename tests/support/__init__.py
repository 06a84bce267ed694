"""The test harness. docs/development.md describes it."""
