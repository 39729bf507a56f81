"""A file for `multi_turn.function_tool_path`."""

import time

from verl.tools.function_tool import function_tool


@function_tool
def divide(a: int, b: int):
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return {"quotient": a / b}, 0.5, {"exact": a % b == 0}


@function_tool
def fetch(seconds: int):
    """Wait in a thread, as a tool that uses `requests` does.

    Args:
        seconds: How long.
    """
    time.sleep(seconds)  # waits in a thread
