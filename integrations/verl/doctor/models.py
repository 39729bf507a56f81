"""The actor's and the critic's model. No weights are loaded."""

import copy
import re
from pathlib import Path
from typing import Any

from huggingface_hub.errors import RepositoryNotFoundError
from omegaconf import DictConfig
from transformers import AutoConfig
from verl.trainer.ppo.utils import need_critic
from verl.utils.config import omega_conf_to_dataclass

from rollscope.integrations.verl.doctor.report import Report, first_cause, override

ACTOR_PATH, CRITIC_PATH = "actor_rollout_ref.model.path", "critic.model.path"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.distcp")


def load_actor(config: DictConfig, report: Report) -> Any:
    """verl's `HFModelConfig`, which holds the tokenizer, or None."""
    section = copy.deepcopy(config).actor_rollout_ref.model
    section.use_shm = False  # It would copy the weights.
    if not _is_usable(ACTOR_PATH, section, "The model", f"{ACTOR_PATH}=MODEL", report):
        return None
    try:
        model = omega_conf_to_dataclass(section)
    except Exception as error:
        report.add("error", "model", f"verl cannot load {section.path}: {first_cause(error)}", f"{ACTOR_PATH}=MODEL")
        return None
    if model.custom_chat_template is not None:  # as verl's worker does
        model.tokenizer.chat_template = model.custom_chat_template
    report.add("ok", "model", f"{section.path} is a {model.hf_config.model_type}, and its tokenizer loads.")
    return model


def check_critic(config: DictConfig, report: Report) -> bool:
    """Whether the job has a critic whose model can be read here."""
    if not need_critic(config):
        return False
    actor = config.actor_rollout_ref.model.path
    fix = override(CRITIC_PATH, actor) if actor != config.critic.model.path else f"{CRITIC_PATH}=MODEL"
    reason = "critic.enable=True" if config.critic.enable else "algorithm.adv_estimator=gae"
    if not _is_usable(CRITIC_PATH, config.critic.model, f"The critic is on ({reason}), and its model", fix, report):
        return False
    report.add("ok", "critic", f"The critic starts from {config.critic.model.path}.")
    return True


def _is_usable(key: str, section: DictConfig, subject: str, fix: str, report: Report) -> bool:
    path, check = str(section.get("hf_config_path") or section.path), "critic" if key == CRITIC_PATH else "model"
    directory, name = Path(path), f"{subject} ({key}={section.path})"
    if path.startswith("hdfs://"):
        report.add("unchecked", check, f"{name} is on HDFS.")
        return False
    if not directory.is_dir() and not _HUB_NAME.fullmatch(path):
        if path.startswith("~") and directory.expanduser().is_dir():
            report.add(
                "error",
                check,
                f"{name} has a ~, which verl does not expand.",
                override(key, str(directory.expanduser())),
            )
        else:
            report.add("error", check, f"{name} is no directory, and no name on the Hugging Face Hub.", fix)
        return False
    if directory.is_dir() and not (directory / "config.json").is_file():
        report.add("error", check, f"{name} has no config.json.", fix)
        return False

    try:
        AutoConfig.from_pretrained(path, trust_remote_code=bool(section.get("trust_remote_code")))
    except Exception as error:
        if "trust_remote_code" in str(error):
            report.add(
                "error", check, f"{name} brings code of its own.", f"{key.removesuffix('path')}trust_remote_code=True"
            )
        elif isinstance(error.__cause__, RepositoryNotFoundError):
            report.add("error", check, f"{name} is no directory, and the Hub has no such model for you.", fix)
        elif directory.is_dir():
            report.add("error", check, f"{name} cannot be read: {first_cause(error).splitlines()[0]}", fix)
        else:
            report.add("unchecked", check, f"{name} is no directory, and cannot be fetched from the Hub here.")
        return False
    weights = Path(str(section.path))
    if weights.is_dir() and not any(next(weights.glob(pattern), None) for pattern in _WEIGHTS):
        report.add("warning", check, f"{name} holds no weights.", fix)
    return True
