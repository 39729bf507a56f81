"""The rollout engine, and vLLM's tool parser."""

import copy
import difflib
from importlib.util import find_spec

from omegaconf import DictConfig, OmegaConf
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutReplicaRegistry

from rollscope.integrations.verl import versions
from rollscope.integrations.verl.doctor.report import Report, first_cause
from rollscope.integrations.verl.preflight import is_external_module
from rollscope.integrations.verl.startup import is_recorded
from rollscope.integrations.verl.variables import EXTERNAL_MODULES
from rollscope.integrations.vllm import parser_plugin

NAME_KEY = "actor_rollout_ref.rollout.name"
_PACKAGES = {"vllm": "vllm", "sglang": "sglang", "trtllm": "tensorrt_llm"}


def check_engine(config: DictConfig, report: Report) -> None:
    name, known = OmegaConf.select(config, NAME_KEY), list(RolloutReplicaRegistry._registry)
    if name is None:
        report.add("error", "engine", f"{NAME_KEY} is not set, and verl has no default.", f"{NAME_KEY}=vllm")
    elif name not in known and (meant := difflib.get_close_matches(str(name).lower(), known, n=1)):
        report.add("error", "engine", f"verl has no rollout engine {name}.", f"{NAME_KEY}={meant[0]}")
    elif name not in known:
        report.add("unchecked", "engine", f"{name} is none of verl's engines. A plugin has to register it in the job.")
    elif name in _PACKAGES and find_spec(_PACKAGES[name]) is None:
        report.add("unchecked", "engine", f"{_PACKAGES[name]} is not installed here.")

    rollout = copy.deepcopy(config).actor_rollout_ref.rollout
    rollout.name = name or "vllm"
    try:
        omega_conf_to_dataclass(rollout)
    except Exception as error:
        report.add("error", "engine", f"verl refuses actor_rollout_ref.rollout with {first_cause(error)}")


def check_parser_plugin(config: DictConfig, report: Report) -> None:
    settings = parser_plugin.engine_settings(config.actor_rollout_ref.rollout)
    plugin, parser = settings.get("tool_parser_plugin"), settings.get("tool_call_parser")
    prefix, check = f"+{parser_plugin.ENGINE_KWARGS}", "vllm parser"
    if settings.get("enable_auto_tool_choice") and not parser:
        report.add("error", check, "enable_auto_tool_choice needs a parser.", f"{prefix}.tool_call_parser=NAME")
    elif plugin and not parser:
        report.add("warning", check, "No parser of the plugin is chosen.", f"{prefix}.tool_call_parser=NAME")
    if parser and not settings.get("enable_auto_tool_choice"):
        message = f"vLLM uses the parser {parser} only with enable_auto_tool_choice."
        report.add("warning", check, message, f"{prefix}.enable_auto_tool_choice=True")
    if plugin:
        parser_plugin.check_file(plugin)
        by_manager = versions.MANAGER_STARTS_SERVERS and is_recorded(config)
        if not (by_manager or versions.has_entry_point() or is_external_module()):
            message = (
                f"This verl loads no plugin by itself. Set {EXTERNAL_MODULES}=rollscope.integrations.verl.preflight."
            )
            report.add("error", check, message)
    if not (plugin or parser):
        return

    if find_spec("vllm") is None:
        doubt = (
            f"{plugin} compiles. Whether it loads and registers its parser" if plugin else f"Whether {parser} exists"
        )
        report.add("unchecked", check, f"{doubt} takes vLLM to tell, which is not installed here.")
    elif plugin:
        parser_plugin.registered_parsers()  # If vLLM itself cannot be imported, that is not the plugin's fault.
        parser_plugin.load_plugin(plugin, parser)
        report.add("ok", check, f"{plugin} loads{f' and registers {parser}' if parser else ''}.")
    else:
        parser_plugin.check_builtin(str(parser))
        report.add("ok", check, f"vLLM has the parser {parser}.")
