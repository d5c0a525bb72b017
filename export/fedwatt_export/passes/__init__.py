"""Edits to a traced graph that has no mutation left in it."""
