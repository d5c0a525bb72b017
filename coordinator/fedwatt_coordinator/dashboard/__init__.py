"""A run as one page, live or in a file, and as figures for Prometheus."""
