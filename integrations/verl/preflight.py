"""A `verl.plugins` entry point that moves rollscope's start-up checks ahead of the GPU work.

verl imports the manager class only after it has loaded the models, and after the dataset has read the tool config.
This module does nothing unless the command line names rollscope or a config file of the user's own.
"""

import functools
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# Set for all of the job's Ray processes, so that the dataset can load `type: mcp` entries too.
HAS_MCP_TOOLS = "ROLLSCOPE_HAS_MCP_TOOLS"
_CONFIG_FILE_FLAGS = ("--config-", "-cn", "-cp", "-cd")


def check(config: Any) -> None:
    from omegaconf import OmegaConf

    from rollscope.integrations.verl import options

    manager = str(OmegaConf.select(config, options.MANAGER_KEY))
    if manager.startswith("rollscope."):
        print(f"rollscope: recording to {options.create_run(config)}", flush=True)
        options.pin_directory(config)
        if _check_mcp_tools(config):
            OmegaConf.update(config, f"ray_kwargs.ray_init.runtime_env.env_vars.{HAS_MCP_TOOLS}", "1", force_add=True)
    elif "rollscope" in config:
        options.create_run(config)
        options.pin_directory(config)
        if manager == "None":
            print(f"rollscope: to record every rollout, add +{options.MANAGER_KEY}={options.MANAGER}")


def _check_mcp_tools(config: Any) -> bool:
    """Reach the job's MCP servers, and return whether it has any."""
    from verl.utils.import_utils import resolve_config_path

    from rollscope.integrations.verl.tool_config import is_mcp, mcp_tool_configs, read_entries

    path = config.actor_rollout_ref.rollout.multi_turn.tool_config_path
    if not path:
        return False
    with suppress(FileNotFoundError):  # `read_entries` says it better.
        path = resolve_config_path(path)
    mcp_entries = {index: entry for index, entry in enumerate(read_entries(Path(path))) if is_mcp(entry)}
    for index, entry in mcp_entries.items():
        mcp_tool_configs(entry, f"{path}: tools[{index}]")
    return bool(mcp_entries)


def _check_with_verls_validation() -> None:
    from verl.utils import config as verl_config

    from rollscope.integrations.errors import ConfigError

    validate_config = verl_config.validate_config

    @functools.wraps(validate_config)
    def validate_and_check(config: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            check(config)
        except ConfigError as error:
            raise SystemExit(f"rollscope: {error}") from None
        return validate_config(config, *args, **kwargs)

    verl_config.validate_config = validate_and_check


if os.environ.get(HAS_MCP_TOOLS):
    from rollscope.integrations.verl.tool_config import accept_mcp_entries

    accept_mcp_entries()
elif any(
    argument.startswith(_CONFIG_FILE_FLAGS) or "=rollscope." in argument or argument.lstrip("+").startswith("rollscope")
    for argument in sys.argv[1:]
):
    _check_with_verls_validation()
