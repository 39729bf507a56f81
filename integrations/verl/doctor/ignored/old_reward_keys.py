"""The reward's older keys, such as `custom_reward_function.path`. Hydra takes them, and only some entry points do."""

import copy
from typing import Any

from omegaconf import DictConfig, OmegaConf
from verl.experimental.reward_loop import migrate_legacy_reward_impl

from rollscope.integrations.verl.doctor.composition import flatten
from rollscope.integrations.verl.doctor.entry_point import EntryPoint
from rollscope.integrations.verl.doctor.report import Report, override

SECTIONS = ("custom_reward_function", "reward_model", "sandbox_fusion")
# These say how the reward is served. The others say what it is.
_RESOURCES = ("num_workers", "n_gpus_per_node", "nnodes", "enable_resource_pool", "max_concurrent")


def settle_reward_keys(config: DictConfig, entry: EntryPoint, report: Report) -> None:
    """Leaves `config.reward` as the job will have it, or as the user meant it if that is reported as a mistake."""
    given = [key for key, value in _leaves({name: config.get(name) for name in SECTIONS}).items() if value is not None]
    if not given:
        return
    named = ", ".join(given) if len(given) <= 3 else f"{', '.join(given[:2])} and {len(given) - 2} more such keys"
    migrated = migrate_legacy_reward_impl(copy.deepcopy(config))
    if entry.calls("migrate_legacy_reward_impl"):
        config.reward = migrated.reward
        return

    before, after = _leaves({"reward": config.reward}), _leaves({"reward": migrated.reward})
    meant = {key: value for key, value in after.items() if value not in (None, before.get(key))}
    is_serious = any(not key.endswith(_RESOURCES) and ".rollout." not in key for key in meant)
    report.add(
        "error" if is_serious else "warning",
        "reward",
        f"This verl's {entry.module} ignores {named}. It reads the reward's settings only under `reward.`"
        + (", so the job would get another reward than you meant." if is_serious else "."),
        *(override(key if key in before else f"+{key}", value) for key, value in meant.items()),
    )
    for key, value in meant.items():
        OmegaConf.update(config, key, value, force_add=True)


def _leaves(sections: dict[str, Any]) -> dict[str, Any]:
    plain = {name: OmegaConf.to_container(section) for name, section in sections.items() if section is not None}
    return {key: value for key, value in flatten(plain).items() if not isinstance(value, dict)}
