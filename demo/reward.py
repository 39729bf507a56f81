"""The demo's reward function."""

from typing import Any

from rollscope.demo.lake import FELL, WON

COST_OF_A_MOVE = 0.02


def compute_score(solution_str: str, **_: Any) -> dict[str, float]:
    won, moves = WON in solution_str, solution_str.count("<tool_call>")
    return {"score": won * (1 - COST_OF_A_MOVE * moves), "won": float(won), "fell": float(FELL in solution_str)}
