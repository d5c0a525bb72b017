"""Chooses local work for the least time or carbon. Nothing is imported here, as the command needs `space` early."""
