import time


def wait_until(condition, timeout=60, what=None, interval=0.05):
    """Returns the condition's first true value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what or 'a condition'}; last value: {value!r}")
        time.sleep(interval)
    return value
