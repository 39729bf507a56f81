"""Reports what only the framework's worker knows: an episode's identity, its reward, and the chains that train."""

import dataclasses
import functools
from typing import Any

from rollscope.integrations.agents.uni_agent.reports import (
    IDENTITY,
    Chain,
    Ended,
    Failure,
    Link,
    Scoring,
    current_link,
    losses,
)
from rollscope.integrations.agents.uni_agent.runner import RecordedRunner, hook_toolbox
from rollscope.integrations.patching import Wrapper


class ReportingWorker:
    """A mixin for `AgentFrameworkWorker`. The framework keeps its class, which may be the user's own."""

    framework: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        hook_toolbox()
        framework, gateways = self.framework, self.framework.gateway_manager
        framework._run_session = functools.partial(_run_session, framework._run_session, framework)
        framework._score_trajectories = functools.partial(_score, framework._score_trajectories)
        gateways.create_session = functools.partial(_create_session, gateways.create_session, gateways)


async def _run_session(original: Wrapper, framework: Any, /, **kwargs: Any) -> Any:
    link = Link()
    with losses.guard("an episode's identity"):
        link.identity = _identity(kwargs)
        runner = kwargs["runner_config"]
        if runner.dispatch_mode == "ray_task":
            kwargs["runner_config"] = dataclasses.replace(
                runner,
                runner_fqn=f"{RecordedRunner.__module__}.{RecordedRunner.__name__}",
                runner_kwargs={"link": link, "runner_fqn": runner.runner_fqn, "runner_kwargs": runner.runner_kwargs},
            )
    with link.entered("framework"):
        try:
            outcome = await original(**kwargs)
        except BaseException as error:
            link.send(Ended(Failure.of(error)))
            raise
    report = Ended()
    with losses.guard("an episode's sequences and reward"):
        report = _ending(outcome[0], masks_unfinished=framework._mask_unfinished_episode)
    await link.deliver(report)
    return outcome


async def _create_session(original: Wrapper, gateways: Any, /, session_id: str, **kwargs: Any) -> Any:
    if (link := current_link()) is None or not link.identity:
        return await original(session_id, **kwargs)
    identity, link.identity = link.identity, {}  # The link travels to the runner, which has no use for it.
    session = await original(
        session_id, **kwargs | {"metadata": {**(kwargs.get("metadata") or {}), IDENTITY: identity}}
    )
    with losses.guard("an episode's gateway"):
        link.session_id, link.gateway = session_id, gateways._get_gateway(session_id)[0]
    return session


async def _score(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
    if link := current_link():
        link.send(Scoring())
    return await original(*args, **kwargs)


def _identity(arguments: dict[str, Any]) -> dict[str, Any]:
    """uni-agent's `sample_index` is a position in the batch. Ours is the dataset's index, as in verl."""
    # A row of a tensor would take its whole batch along when it is pickled.
    row = {
        key: value.clone() if hasattr(value, "clone") else value for key, value in arguments["sample_fields"].items()
    }
    return {
        "agent": arguments["runner_name"],
        "step": arguments["global_steps"],
        "validate": bool(row.get("validate", False)),
        "group_id": row["uid"],
        "sample_index": row.get("index"),
        "rollout_n": arguments["session_index"],
        "dataset": row,
    }


def _ending(trajectories: list[Any], *, masks_unfinished: bool) -> Ended:
    if not trajectories:
        return Ended(Failure("error", "The agent completed no model call, so uni-agent counts the episode as failed."))
    chains = []
    for chain in trajectories:
        mask, metadata = chain.response_mask, {"num_turns": chain.num_turns, "extra_fields": chain.extra_fields}
        if masks_unfinished and chain.reward_info.get("finished") is False:
            mask, metadata["masked"] = [0] * len(mask), "mask_unfinished_episode"
        chains.append(Chain(chain.prompt_ids, chain.response_ids, mask, chain.response_logprobs, metadata))
    last = trajectories[-1]
    return Ended(None, chains, last.reward_score, last.reward_info, last.extra_fields.get("reward_extra_info"))
