"""Rows as the model will see them, built by verl's own loop."""

import copy
import time
from typing import Any

from omegaconf import DictConfig
from verl.experimental.agent_loop import SingleTurnAgentLoop
from verl.experimental.agent_loop.agent_loop import DictConfigWrap

from rollscope.integrations.verl import versions
from rollscope.integrations.verl.doctor.data import Rows
from rollscope.integrations.verl.doctor.loops import is_kind
from rollscope.integrations.verl.doctor.report import Report, first_cause
from rollscope.integrations.verl.doctor.template import TEMPLATE_FIX
from rollscope.integrations.verl.doctor.tools import Toolbox
from rollscope.tracer.secrets import mask

MEASURING_SECONDS = 0.7  # for each split


class Prompter:
    """It has to be made inside the event loop that uses it."""

    def __init__(self, config: DictConfig, model: Any, toolbox: Toolbox, loops: dict[str, type | None]) -> None:
        self._config, self._toolbox, self._loops, self._tokenizer = config, toolbox, loops, model.tokenizer
        uncut = copy.deepcopy(config)
        uncut.actor_rollout_ref.rollout.prompt_length = 2**31
        self._builder = SingleTurnAgentLoop(
            trainer_config=DictConfigWrap(uncut),
            server_manager=None,
            tokenizer=model.tokenizer,
            processor=model.processor,
            dataset_cls=None,
            data_config=DictConfigWrap(config.data),
            hf_model_type=model.hf_config.model_type,
        )

    async def text(self, messages: list[Any], tools: list[Any] | None) -> str:
        return str(self._tokenizer.decode(await versions.initial_tokens(self._builder, messages, tools)))

    async def show_first(self, rows: Rows, report: Report) -> None:
        row = rows.sample[0]
        messages, extra_info = row[self._config.data.prompt_key], _extra_info(row)
        gyms = [tool for tool in self._toolbox.tools if getattr(tool, "is_environment", False)]
        if gyms and self._schemas(row):
            messages = await _start_episode(gyms, messages, extra_info, report)
        try:
            ids = await versions.initial_tokens(self._builder, messages, self._schemas(row))
        except Exception as error:
            report.add("error", "template", f"The chat template fails with {first_cause(error)}", TEMPLATE_FIX)
            return
        ids = ids[-self._config.data.max_prompt_length :] if versions.CUTS_LONG_PROMPTS else ids
        report.prompt, report.prompt_tokens = mask(self._tokenizer.decode(ids)), len(ids)
        if not self._toolbox.is_complete:
            report.add("unchecked", "tools", "The prompt is shown and measured without the tools that did not load.")

    async def check_lengths(self, rows: Rows, report: Report) -> None:
        """Goes by the first rows. Those that verl will drop are taken off the count."""
        data, deadline, lengths = self._config.data, time.monotonic() + MEASURING_SECONDS, []
        for row in rows.sample[: rows.count]:
            lengths.append(len(await versions.initial_tokens(self._builder, row[data.prompt_key], self._schemas(row))))
            if time.monotonic() > deadline:
                break
        too_long = sum(length > data.max_prompt_length for length in lengths)
        if not too_long:
            return
        is_filtered = data.get("filter_overlong_prompts", True)
        fate = "drops" if is_filtered else "cuts the start off" if versions.CUTS_LONG_PROMPTS else "fails on"
        report.add(
            "error" if fate == "fails on" or too_long == len(lengths) else "warning",
            "data",
            f"{too_long} of the first {len(lengths)} prompts in {rows.key}, with their tools, are longer than "
            f"data.max_prompt_length={data.max_prompt_length}. verl {fate} those.",
            f"data.max_prompt_length={1 << max(lengths).bit_length()}",
        )
        if is_filtered:
            rows.count -= too_long

    def _schemas(self, row: dict[str, Any]) -> list[Any] | None:
        loop = row.get("agent_name") or self._config.actor_rollout_ref.rollout.agent.default_agent_loop
        if is_kind(self._loops.get(loop), SingleTurnAgentLoop):
            return None
        schemas = self._toolbox.schemas
        selected = versions.HAS_TOOL_SELECTION and _extra_info(row).get("tool_selection")
        return [schemas[name] for name in selected or schemas if name in schemas]


def _extra_info(row: dict[str, Any]) -> dict[str, Any]:
    return extra if isinstance(extra := row.get("extra_info"), dict) else {}


async def _start_episode(gyms: list[Any], messages: list[Any], extra_info: dict[str, Any], report: Report) -> list[Any]:
    from rollscope.integrations.mcp.gym import Episode
    from rollscope.integrations.verl.tools.environment import seed_of, with_first_observation

    given = (((extra_info.get("tools_kwargs") or {}).get(tool.name) or {}).get("create_kwargs") for tool in gyms)
    client, seed = gyms[0].client, seed_of(next(filter(None, given), {}), extra_info)
    messages, fault = await with_first_observation(messages, Episode(client.server, seed, client.settings))
    if fault is not None:
        report.add("error", "mcp", f"{client.server.name} starts no episode: {fault}. Is it an MCP-Gym?")
    return messages
