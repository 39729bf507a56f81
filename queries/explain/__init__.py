"""What changed in a run, and what training is rewarding. docs/explain.md has the method.

features/ notes what each rollout did, analysis/ finds what stands out from noise, and the modules here tell of it.
"""

from rollscope.queries.explain.analysis.table import Part, parse_steps
from rollscope.queries.explain.items import Curve, Example, Explanation, Item
from rollscope.queries.explain.report import explain

__all__ = ["Curve", "Example", "Explanation", "Item", "Part", "explain", "parse_steps"]
