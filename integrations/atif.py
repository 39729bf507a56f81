"""Harbor's Agent Trajectory Interchange Format, as far as rollscope reads and writes it.

Unknown fields are ignored, so that later versions still load. What ATIF has no field for, such as a rollout's step,
group and reward or a call's status, goes under `extra.rollscope`.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

VERSION = "ATIF-v1.8"
OURS = "rollscope"

Extra = dict[str, Any] | None
TokenId = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
Count = Annotated[int, Meta(ge=0, lt=2**62)]


class _Object(Struct, kw_only=True, omit_defaults=True):
    pass


class Part(_Object, kw_only=True):
    type: str
    text: str | None = None
    source: Extra = None  # where an image or a sound is


Content = str | list[Part] | None


class Agent(_Object, kw_only=True):
    name: str
    version: str | None = None
    model_name: str | None = None
    tool_definitions: list[Any] | None = None
    extra: Extra = None


class ToolCall(_Object, kw_only=True):
    tool_call_id: str
    function_name: str
    arguments: Any
    extra: Extra = None


class SubagentRef(_Object, kw_only=True):
    trajectory_id: str | None = None
    session_id: str | None = None
    trajectory_path: str | None = None


class Result(_Object, kw_only=True):
    source_call_id: str | None = None
    content: Content = None
    subagent_trajectory_ref: list[SubagentRef] | None = None
    extra: Extra = None


class Observation(_Object, kw_only=True):
    results: list[Result]


class Metrics(_Object, kw_only=True):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    cached_tokens: Count | None = None
    cost_usd: float | None = None
    prompt_token_ids: list[TokenId] | None = None
    completion_token_ids: list[TokenId] | None = None
    logprobs: list[float | None] | None = None
    extra: Extra = None


class Step(_Object, kw_only=True):
    step_id: int | None = None
    timestamp: str | None = None
    source: Literal["system", "user", "agent"]
    model_name: str | None = None
    message: Content = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    observation: Observation | None = None
    metrics: Metrics | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None
    extra: Extra = None

    @property
    def results(self) -> list[Result]:
        return self.observation.results if self.observation else []


class Trajectory(_Object, kw_only=True):
    schema_version: str | None = None
    session_id: str | None = None
    trajectory_id: str | None = None
    agent: Agent
    steps: list[Step]
    notes: str | None = None
    final_metrics: Extra = None
    continued_trajectory_ref: str | None = None
    subagent_trajectories: "list[Trajectory] | None" = None
    extra: Extra = None


def text_of(content: Content) -> str:
    """An image or a sound is named by its path."""
    if not isinstance(content, list):
        return content or ""
    return "\n".join(
        f"[{part.type}: {(part.source or {}).get('path')}]" if part.text is None else part.text for part in content
    )


def ours(extra: Extra) -> dict[str, Any]:
    found = (extra or {}).get(OURS)
    return found if isinstance(found, dict) else {}
