"""Backs up, restores and prunes a service's folder, while the service runs or not."""
