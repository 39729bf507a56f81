"""What verl looks up only once the first rollouts are over: the advantage estimator and the reward function."""

import difflib
from pathlib import Path

from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.core_algos import ADV_ESTIMATOR_REGISTRY

from rollscope.integrations.errors import suggest
from rollscope.integrations.verl.doctor.report import Report

ESTIMATOR_KEY = "algorithm.adv_estimator"
REWARD_KEYS = ("reward.custom_reward_function.path", "custom_reward_function.path")  # verl still takes the older one.


def check_estimator(config: DictConfig, report: Report) -> None:
    name, known = str(OmegaConf.select(config, ESTIMATOR_KEY)), list(ADV_ESTIMATOR_REGISTRY)
    if name not in known:
        fix = [f"{ESTIMATOR_KEY}={meant}" for meant in difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.5)]
        message = f"{ESTIMATOR_KEY} is {name}, which is not registered with verl. {suggest(name.lower(), known)}"
        report.add("error", "algorithm", message, *fix)


def check_reward_function(config: DictConfig, report: Report) -> None:
    for key in REWARD_KEYS:
        path = str(OmegaConf.select(config, key) or "")
        if path and not path.startswith("pkg://") and not Path(path.removeprefix("file://")).is_file():
            report.add("error", "reward", f"{key} is {path}, and there is no such file.", f"{key}=FILE")
