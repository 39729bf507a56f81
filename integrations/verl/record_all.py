"""Records a job whatever manager it has: VERL_USE_EXTERNAL_MODULES=rollscope.integrations.verl.record_all

It is for trainers that hard-code their manager, and for users who have one of their own. verl imports it in every
process, so it loads nothing heavy until a manager starts its workers.
"""

from typing import Any

import wrapt

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.patching import Wrapper, wrap_family
from rollscope.integrations.verl import preflight, versions  # noqa: F401 (importing `preflight` switches it on)


async def _start_workers(original: Wrapper, manager: Any, /, *args: Any, **kwargs: Any) -> None:
    from rollscope.integrations.verl.manager import start_recorded_workers

    await start_recorded_workers(original, manager, *args, **kwargs)


@wrapt.when_imported("verl.experimental.agent_loop.agent_loop")
def _hook_every_manager(module: Any) -> None:
    if not hasattr(getattr(module, "AgentLoopManager", None), "_init_agent_loop_workers"):
        raise ConfigError(
            f"{__name__} cannot record this verl: AgentLoopManager._init_agent_loop_workers is gone. "
            f"Upgrade rollscope, or install one of verl {', '.join(versions.TESTED)}."
        )
    wrap_family(module.AgentLoopManager, _init_agent_loop_workers=_start_workers)


@wrapt.when_imported("verl.experimental.separation.ray_trainer")
def _hook_the_separate_trainer(_: Any) -> None:
    from rollscope.integrations.verl.trainer.separate_actor import join_at_first_timer

    join_at_first_timer()
