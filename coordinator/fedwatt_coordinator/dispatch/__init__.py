"""Shares one fleet among the tasks that are being served. `dispatcher` explains the design."""
