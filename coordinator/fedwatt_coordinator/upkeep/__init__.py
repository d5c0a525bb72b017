"""Backs up, restores and prunes a service's folder, and removes tasks from it, while the service runs or not.

Backing up, pruning and removing take turns at the folder `runs`, so that none deletes what another is about to copy.
"""
