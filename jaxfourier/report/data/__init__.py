"""Results as JSON documents and CSV tables."""
