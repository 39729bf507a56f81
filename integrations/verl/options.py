"""The `+rollscope.*` options, and the run that a verl config stands for."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from rollscope.integrations.errors import ConfigError, suggest
from rollscope.tracer.layout import RunDirectory, RunError

MANAGER_KEY = "actor_rollout_ref.rollout.agent.agent_loop_manager_class"
MANAGER = "rollscope.integrations.verl.TracedAgentLoopManager"


@dataclass(frozen=True)
class Options:
    dir: Path
    stuck_after: float | None

    @classmethod
    def from_config(cls, config: DictConfig) -> Self:
        section = config.get("rollscope")
        if section is not None and not isinstance(section, Mapping):
            raise ConfigError(f"+rollscope={section} sets no option. Name one, as in +rollscope.dir=PATH.")
        given: dict[Any, Any] = dict(section or {})
        known = [field.name for field in fields(cls)]
        unknown = [
            f"+rollscope.{key} is not an option. {suggest(str(key), known, '+rollscope.')}"
            for key in given
            if key not in known
        ]
        if unknown:
            raise ConfigError("\n".join(unknown))

        directory = given.get("dir")
        if type(directory) not in (str, int, type(None)) and not isinstance(directory, Path):
            raise ConfigError(f"+rollscope.dir={directory} is not a path. Put it in quotes: \"+rollscope.dir='PATH'\".")
        stuck_after = given.get("stuck_after")
        if stuck_after is not None and not (type(stuck_after) in (int, float) and 0 < stuck_after < float("inf")):
            raise ConfigError(f"+rollscope.stuck_after={stuck_after} must be a number of seconds above 0, such as 60.")
        return cls(default_directory() if directory in (None, "") else _absolute(str(directory)), stuck_after)


def default_directory() -> Path:
    return _absolute(os.environ.get("ROLLSCOPE_DIR") or "rollscope-runs")


def create_run(config: DictConfig) -> Path:
    """Check the options, and create or continue the config's run."""
    names = (config.trainer.project_name, config.trainer.experiment_name)
    path = Options.from_config(config).dir.joinpath(*map(_folder_name, names))
    try:
        return RunDirectory.create(path).path
    except RunError as error:
        raise ConfigError(f"{error} To record somewhere else, pass +rollscope.dir=PATH or set ROLLSCOPE_DIR.") from None


def pin_directory(config: DictConfig) -> None:
    """Put the resolved directory in the config: a worker may have another environment and working directory."""
    OmegaConf.update(config, "rollscope", {"dir": str(Options.from_config(config).dir)}, force_add=True)


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()


def _folder_name(name: object) -> str:
    """Experiments are often named after a model, as in Qwen/Qwen3-8B."""
    return re.sub(r"^\.|[/\\\0]", "_", str(name)) or "_"
