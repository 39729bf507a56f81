"""rollscope's own options, and whether this job would be recorded."""

import tempfile

import verl
from omegaconf import DictConfig

from rollscope.integrations.verl import options, versions
from rollscope.integrations.verl.cluster.sidecars import check_sidecars
from rollscope.integrations.verl.doctor.report import Report, first_cause
from rollscope.integrations.verl.hooks import contract
from rollscope.integrations.verl.startup import how_to_record, is_recorded
from rollscope.tracer.format.layout import RunDirectory, RunError


def check_version(report: Report) -> None:
    contract.check()
    if caveat := versions.caveat():
        report.add("warning", "verl", caveat)
    else:
        report.add("ok", "verl", f"verl {verl.__version__} is supported.")


def check_manager(config: DictConfig, report: Report) -> None:
    name = config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class")
    fix = f"+{options.MANAGER_KEY}={options.MANAGER}"
    try:
        if name:
            versions.load(name)
    except Exception as error:
        report.add("error", "recording", f"The manager {name} cannot be imported: {first_cause(error)}", fix)
        return
    if name and not is_recorded(config):
        report.add("warning", "recording", f"Nothing will be recorded. To keep {name}, {how_to_record(config)}.")
    elif not is_recorded(config):
        report.add("warning", "recording", "Nothing will be recorded.", fix)


def check_run_directory(config: DictConfig, report: Report) -> None:
    """It leaves nothing behind, not even the directory."""
    if not is_recorded(config) and "rollscope" not in config:
        return
    chosen = options.Options.from_config(config)
    with report.checking("recording"):
        check_sidecars(chosen)
    run = RunDirectory(options.run_path(config))
    try:
        nearest = next(path for path in (run.path / "journal", run.path, *run.path.parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
        run.check_filesystem(nearest)
        if run.manifest.exists():
            run.check_format()
    except (OSError, RunError) as error:
        problem = f"Cannot write to {run.path}: {error.strerror}." if isinstance(error, OSError) else str(error)
        report.add("error", "recording", problem, "++rollscope.dir=PATH")
    else:
        verb = "continues the run" if run.manifest.exists() else "can record to"
        report.add("ok", "recording", f"The job {verb} {run.path}.")
