"""`fedwatt service`: stays up, and runs the tasks that are submitted to it, each in a process of its own.

Theory of operation
-------------------

The commands and the service share nothing but the service folder (`folder.py`). So the file system decides who may
submit, and the commands work while the service is down.

The folder's queue (`queue.py`) has one entry for each task, with the state that the task should be in. `submit` adds an
entry once it has checked the task and copied its files (`submitting.py`), and `pause`, `resume` and `cancel` change
one (`states.py`). Several times a second, the service compares the entries with its processes, and starts or stops
processes until they agree (`supervisor.py`). It keeps nothing else that matters, so a start after a crash is no
special case.

A task's process (`child.py`) is the coordinator of `fedwatt serve`, which reaches the devices through a pipe to the
service's dispatcher. It alone runs the user's code, and it dies with the service.

Devices may return after a run has ended, with a usage record (`late_records.py`) or without its model
(`late_models.py`).
"""
