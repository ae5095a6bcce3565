"""Results as JSON, rows and tables."""
