"""The `+rollscope.*` options, and the run that a verl config stands for."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from omegaconf import DictConfig, OmegaConf

from rollscope.integrations.errors import ConfigError, suggest
from rollscope.tracer.layout import RunDirectory, RunError
from rollscope.tracer.thresholds import by_name

MANAGER_KEY = "actor_rollout_ref.rollout.agent.agent_loop_manager_class"
MANAGER = "rollscope.integrations.verl.TracedAgentLoopManager"


# Set by the manager in its workers' config: the writer id of the trainer's own recorder.
TRAINER_KEY = "rollscope_trainer"


@dataclass(frozen=True)
class Options:
    dir: Path
    spool_dir: Path | None
    stuck_after: dict[str, float]
    tool_timeout: dict[str, float]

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

        directory, spool = (_path(given, key) for key in ("dir", "spool_dir"))
        return cls(
            directory or default_directory(), spool, _seconds(given, "stuck_after"), _seconds(given, "tool_timeout")
        )


def _path(given: dict[str, Any], key: str) -> Path | None:
    value = given.get(key)
    if type(value) not in (str, int, type(None)) and not isinstance(value, Path):
        raise ConfigError(f"+rollscope.{key}={value} is not a path. Put it in quotes: \"+rollscope.{key}='PATH'\".")
    return None if value in (None, "") else _absolute(str(value))


def _seconds(given: dict[str, Any], key: str) -> dict[str, float]:
    """One number for everything, or a number for each name."""
    value: Any = given.get(key)
    for name, seconds in value.items() if isinstance(value, Mapping) else [("", value)] * (value is not None):
        if not (type(seconds) in (int, float) and 0 < seconds < float("inf")):
            option = f"+rollscope.{key}.{name}".removesuffix(".")
            raise ConfigError(f"{option}={seconds} must be a number of seconds above 0, such as 60.")
    return by_name(value)


def default_directory() -> Path:
    return _absolute(os.environ.get("ROLLSCOPE_DIR") or "rollscope-runs")


def create_run(config: DictConfig) -> Path:
    """Check the options, and create or continue the directory that this process records to."""
    spool = spool_of(config)
    try:
        return RunDirectory.create(spool or _run_path(config)).path
    except RunError as error:
        fix = "+rollscope.spool_dir=PATH" if spool else "+rollscope.dir=PATH or set ROLLSCOPE_DIR"
        raise ConfigError(f"{error} To record somewhere else, pass {fix}.") from None


def spool_of(config: DictConfig) -> Path | None:
    """A local directory to record to, on a node that cannot write to the trainer's run directory."""
    trainer = config.get(TRAINER_KEY)
    if trainer is None or os.access(RunDirectory(_run_path(config)).writer_status(trainer), os.W_OK):
        return None
    return (Options.from_config(config).spool_dir or Path(tempfile.gettempdir())) / f"rollscope-spool-{trainer}"


def _run_path(config: DictConfig) -> Path:
    names = (config.trainer.project_name, config.trainer.experiment_name)
    return Options.from_config(config).dir.joinpath(*map(_folder_name, names))


def pin_directory(config: DictConfig) -> None:
    """Put the resolved directory in the config: a worker may have another environment and working directory."""
    OmegaConf.update(config, "rollscope", {"dir": str(Options.from_config(config).dir)}, force_add=True)


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()


def _folder_name(name: object) -> str:
    """Experiments are often named after a model, as in Qwen/Qwen3-8B."""
    return re.sub(r"^\.|[/\\\0]", "_", str(name)) or "_"
