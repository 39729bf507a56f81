"""An MCP server's tool as a verl tool."""

import functools
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mcp_types
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.mcp import results
from rollscope.integrations.mcp.faults import Fault
from rollscope.integrations.mcp.gym import Episode
from rollscope.integrations.verl.hooks.install import install_hooks
from rollscope.integrations.verl.hooks.rollout import current_rollout
from rollscope.integrations.verl.hooks.tool_hooks import record_outcome
from rollscope.integrations.verl.options import default_directory
from rollscope.integrations.verl.tools import chat_template, environment
from rollscope.integrations.verl.tools.mcp_catalogue import find_tools
from rollscope.integrations.verl.tools.mcp_schema import tool_schema_of
from rollscope.tracer import Recorder, ToolCall, Trajectory, current_tool_call, current_trajectory
from rollscope.tracer.format.records import Status
from rollscope.tracer.secrets import MASK
from rollscope.tracer.text import is_unicode

Outcome = tuple[ToolResponse, float, dict[str, Any]]
_STATUSES: dict[str, Status] = {"timeout": "timeout", "malformed": "malformed"}


@dataclass
class _Instance:
    """What lies between verl's `create` and `release`."""

    create_kwargs: Mapping[str, Any] = field(default_factory=dict)
    own_trajectory: Trajectory | None = None


class TracedMCPTool(BaseTool):
    """One tool of an MCP server. Its metrics, and so its recorded metadata, are the whole `CallToolResult`.

    A `type: mcp` entry makes one for each tool of its servers. As a `type: native` entry, `config` holds
    `mcp_servers_config_path`, and `tool` unless there is only one or `tool_schema` names it.
    """

    recorded_by_rollscope = True

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        install_hooks()
        chat_template.install()
        name = config.get("tool") or (tool_schema.function.name if tool_schema else None)
        where = f"The tool config's {type(self).__name__} entry"
        offered = find_tools(config, [name] if name else None, where, "config.tool")
        if len(offered) > 1:
            names = ", ".join(item.tool.name for item in offered)
            raise ConfigError(f"{where}: a `type: native` entry is one tool. Set config.tool to one of {names}.")
        self.tool, self.client = offered[0].tool, offered[0].client
        self._instances: dict[str, _Instance] = {}
        if self.is_environment:
            environment.install()
        super().__init__(config, tool_schema or tool_schema_of(self.tool))

    @property
    def is_environment(self) -> bool:
        return self.client.settings.session == "mcp_gym"

    def episode(self, trajectory: Trajectory, create_kwargs: Mapping[str, Any]) -> Episode:
        """The trajectory's MCP-Gym episode, which all of the server's tools share."""
        if trajectory not in self.client.episodes:
            seed = environment.seed_of(create_kwargs)
            self.client.episodes[trajectory] = Episode(self.client.server, seed, self.client.settings)
        return self.client.episodes[trajectory]

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        instance_id = instance_id or uuid.uuid4().hex
        self._instances[instance_id] = _Instance(kwargs.get("create_kwargs") or {})
        return instance_id, ToolResponse()

    async def execute(self, instance_id: str, parameters: Any, **kwargs: Any) -> Outcome:
        """A failure is recorded with its cause and told to the model. It is not raised."""
        instance = self._instances.get(instance_id)
        with self._trajectory(instance) as trajectory:
            if (call := current_tool_call()) is not None:
                return await self._call(parameters, instance or _Instance(), call, trajectory)
            with trajectory.tool_call(self.name, parameters) as call:
                outcome = await self._call(parameters, instance or _Instance(), call, trajectory)
                record_outcome(call, outcome)
                return outcome

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        instance = self._instances.pop(instance_id, None)
        if instance is not None and instance.own_trajectory is not None:
            instance.own_trajectory.end()

    def on_result(self, result: mcp_types.CallToolResult, arguments: Any, call: ToolCall) -> Outcome:
        """Turn the server's result into verl's (response, reward, metrics). Override it to format results."""
        rollout = current_rollout()
        with_images = rollout is not None and rollout.takes_images
        rendered = results.render(result, self.client.server.credentials, with_images=with_images)
        text = rendered.text
        if result.is_error:
            call.fail(text or "The server marked the result as an error, and gave no text.")
            call.error_type = "tool_error"
            text = text if text.lower().startswith("error") else f"Error: {text or f'{self.name} failed.'}"
        response = ToolResponse(text=text, image=rendered.images) if rendered.images else ToolResponse(text=text)
        return response, 0.0, results.dump(result)

    def on_fault(self, fault: Fault, arguments: Any) -> Outcome:
        """The same, for a call that got no result."""
        doubt = " The call may have taken effect." if fault.may_have_run else ""
        text = f"Error: {self.name} failed: {fault.summary[:200].rstrip('.')}.{doubt}"
        return ToolResponse(text=text), 0.0, {"error": {"type": fault.error_type, "message": str(fault)}}

    async def _call(self, arguments: Any, instance: _Instance, call: ToolCall, trajectory: Trajectory) -> Outcome:
        try:
            if not isinstance(arguments, dict | None):
                raise Fault("its arguments must be a JSON object", error_type="malformed", may_have_run=False)
            meta = {
                key: value for key, value in (instance.create_kwargs.get("meta") or {}).items() if value is not None
            }
            # The SDK would fail on this while sending, and take the whole session down.
            if not is_unicode(json.dumps([arguments, meta], ensure_ascii=False, default=str)):
                raise Fault("its arguments hold half of a surrogate pair", error_type="malformed", may_have_run=False)
            episode = self.episode(trajectory, instance.create_kwargs) if self.is_environment else None
            result = await self.client.call(self.tool, arguments or {}, meta, call, trajectory)
        except Fault as fault:
            server = self.client.server
            call.fail(f"MCP server {server.name} at {server.address}: {fault}", _STATUSES.get(fault.error_type))
            call.error_type = fault.error_type
            fault.summary = server.credentials.mask(fault.summary)
            return self.on_fault(fault, arguments)
        response, reward, metrics = self.on_result(result, arguments, call)
        if MASK in (response.text or ""):
            call.recorder.losses.add("a credential in an MCP result was masked, for the model too")
        if episode is not None:
            reward, metrics["control"] = await environment.after_move(episode, call)
        return response, reward, metrics

    @contextmanager
    def _trajectory(self, instance: _Instance | None) -> Iterator[Trajectory]:
        """Outside any agent loop, the life of an instance counts as a trajectory."""
        if trajectory := current_trajectory() or (instance and instance.own_trajectory):
            yield trajectory
            return
        trajectory = _recorder_outside_loops(default_directory()).trajectory(type(self).__name__)
        if instance is not None:
            instance.own_trajectory = trajectory
        with nullcontext() if instance else trajectory:
            yield trajectory


@functools.cache
def _recorder_outside_loops(directory: Path) -> Recorder:
    return Recorder(directory / "standalone" / "mcp_tools")
