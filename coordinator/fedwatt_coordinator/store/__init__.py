"""The run folder: a SQLite database, checkpoints, and a copy of the bundle."""
