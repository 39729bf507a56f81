"""A file for `multi_turn.function_tool_path`."""

from verl.tools.function_tool import function_tool


@function_tool
def divide(a: int, b: int):
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return {"quotient": a / b}, 0.5, {"exact": a % b == 0}
