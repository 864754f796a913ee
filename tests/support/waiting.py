import time


def wait_until(condition, timeout=60, what=None):
    """Poll until `condition()` is truthy, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(0.01)
    return value
