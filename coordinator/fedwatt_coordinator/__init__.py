"""The server's side: runs a task over a fleet and reports what it cost.

Nothing is imported here, because the `fedwatt` command must start without its extras to name them.
"""
