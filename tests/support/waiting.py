import time


def until(condition, timeout_s=60):
    """Poll until the condition gives something true, and return that."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "gave up waiting"
        time.sleep(0.02)
    return result


def is_gone(process):
    """A process is a zombie once its first thread has ended, but has its files and locks until the last has."""
    import psutil  # the agent's tests run without it

    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
