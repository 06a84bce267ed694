"""From rows to acknowledged records."""
