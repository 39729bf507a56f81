"""One import: finds the files, tells their formats apart, and accounts for whatever could not be read."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from tokenizers import Tokenizer

from rollscope.integrations.importers.atif.files import AtifCollector, is_atif, is_trial, trajectories_in, trial_of
from rollscope.integrations.importers.json_files import Damage, Entry, read_values
from rollscope.integrations.importers.otlp_json import is_otlp, read_spans
from rollscope.integrations.importers.target import Target
from rollscope.integrations.importers.traces import TraceCollector
from rollscope.integrations.importers.uni_agent_dumps import SessionReader, is_session_dump
from rollscope.integrations.importers.verl_dumps import DumpReader, is_dump_row
from rollscope.integrations.importers.verl_logs import MetricCollector, is_console_name, is_log_row
from rollscope.tracer import secrets
from rollscope.tracer.format.layout import RunDirectory, RunError

MAX_FOLDERS = 20_000
REPORTS_FOR_A_FILE = 10
# After this many problems and no rollout, a file is of some other kind.
MAX_FOREIGN_LINES = 100
PROJECT = "imported"

_FILE = re.compile(r".+\.(jsonl?|ndjson)(\.gz)?", re.IGNORECASE)
# A folder with such a name says what it holds, and the one above it says of which experiment.
_GENERIC_WORD = r"(verl|train|training|val|valid|validation|eval|rollouts?|dumps?|data|dir|generations|traces|logs?)"
_UNI_AGENT_FOLDER = r"step_\d+|session-sample-.+"
_GENERIC = re.compile(rf"{_GENERIC_WORD}([-_]{_GENERIC_WORD})*|trajector(y|ies)|{_UNI_AGENT_FOLDER}", re.IGNORECASE)
_FORMATS = "verl's rollout dumps (<step>.jsonl) or logs, uni-agent's dumps, ATIF or OTLP JSON"
_FOREIGN = 'it has neither "input" and "output", nor "resourceSpans", nor "agent" and "steps"'


def _find_files(paths: Sequence[Path], warn: Callable[[str], None]) -> list[Path]:
    """A file that is named is taken whatever its name."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise RunError(f"{path} does not exist. Give a file or a folder of {_FORMATS}.")
        found = _files_in(path, warn) if path.is_dir() else [path]
        if not found:
            raise RunError(f"{path} holds no .jsonl or .json file. Give a file or a folder of {_FORMATS}.")
        files += found
    return files


def _files_in(root: Path, warn: Callable[[str], None]) -> list[Path]:
    def skip(error: OSError) -> None:
        warn(f"The folder {error.filename} is left out: {error.strerror}.")

    files = []
    for count, (folder, subfolders, names) in enumerate(os.walk(root, onerror=skip)):
        if count > MAX_FOLDERS:
            raise RunError(f"{root} has more than {MAX_FOLDERS:,} folders to search. Give one further down.")
        if is_trial(Path(folder)):
            files += trajectories_in(Path(folder))
            subfolders.clear()
            continue
        if any(is_trial(Path(folder, name)) for name in subfolders[:1]):  # Harbor's job folder
            names = [name for name in names if name not in ("config.json", "lock.json", "result.json")]
        is_run = "run.json" in names and "sealed" in subfolders
        subfolders[:] = [] if is_run else [name for name in subfolders if not name.startswith(".")]
        for link in filter(os.path.islink, (Path(folder, name) for name in subfolders)):
            warn(f"The folder {link} is left out, because it is a symbolic link. Name it to import it.")
        names = [name for name in names if _FILE.fullmatch(name) or is_console_name(name)]
        files += [Path(folder, name) for name in names if name[0] != "." and not is_run]
    return sorted(filter(Path.is_file, files), key=lambda file: (file.parent, len(file.name), file.name))


def assign_runs(
    paths: Sequence[Path], into: Path, name: str | None, warn: Callable[[str], None]
) -> dict[Path, list[Path]]:
    """The files for each run. Unless it is named, each experiment's folder gets its own, so that groups do not mix."""
    is_run = RunDirectory(into).manifest.exists()
    if is_run and name:
        raise RunError(f"{into} is a run already, so it cannot be given a name. Leave out --name.")
    runs = defaultdict(list)
    for file in _find_files(paths, warn):
        run = into if is_run else into / _folders(name or _experiment_of(file, is_alone=[file] == list(paths)))
        runs[run.resolve()].append(file)
    return runs


def _experiment_of(file: Path, *, is_alone: bool) -> str:
    if trial := trial_of(file):  # Its job's folder names it.
        file, is_alone = trial, False
    stem, folders = file.name.partition(".")[0], file.absolute().parent.resolve().parts[:0:-1]
    names = [stem, *folders] if is_alone and stem and not stem.isdecimal() else folders
    return next((name for name in names if not _GENERIC.fullmatch(name)), "rollouts")


def _folders(name: str) -> Path:
    *project, experiment = (re.sub(r"^\.|[\\\0]", "_", part) or "_" for part in name.strip("/").split("/"))
    return Path("_".join(project) or PROJECT, experiment)


class Import:
    def __init__(
        self,
        target: Target,
        *,
        validate: bool | None,
        warn: Callable[[str], None],
        progress: Callable[[str], None],
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self._target, self._validate, self._warn, self._progress = target, validate, warn, progress
        self._traces, self.metrics = TraceCollector(target), MetricCollector(target.path)
        self._atif = AtifCollector(target, validate, warn)
        self._sessions, self._has_tokenizer = SessionReader(target, validate, tokenizer), tokenizer is not None
        self.problems = self.padding_rows = self.rows_of_other_kind = self.held_traces = self.bad_scores = 0
        secrets.register_environment()

    def read(self, files: Sequence[Path], *, rootless: bool) -> None:
        """A root that is made up stays for ever, so a trace waits for its own unless `rootless` is set."""
        for number, file in enumerate(files, 1):
            try:
                self._read_file(file, f"File {number:,} of {len(files):,}")
            except OSError as error:
                self.problems += 1
                self._warn(f"Cannot read {file}: {error.strerror}.")
            self._traces.flush(rootless=rootless and number == len(files))
        self.held_traces = self._traces.finish()
        if self.held_traces:
            self._warn(
                f"{self.held_traces:,} traces have no root span yet, and are held back. "
                "Import again once they have ended, or add --rootless if no more spans will come."
            )
        self._atif.finish(rootless=rootless)
        self.problems += self._atif.problems
        if trials := len(self._atif.held_trials):
            self.held_traces += trials
            self._warn(
                f"{trials:,} trials have no result.json yet, and are held back. "
                "Import again once they have ended, or add --rootless if they never will."
            )
        if self._sessions.sessions and not self._has_tokenizer:
            self._warn("uni-agent's dumps have only token ids. For text and tool calls, import with --tokenizer MODEL.")
        self._target.seal()
        self.metrics.write()

    def summary(self) -> str:
        target = self._target
        notes = {
            "were there already": target.known_rollouts,
            "rows keep the other --kind, which only a new run can change": self.rows_of_other_kind,
            "rows of verl's padding are left out": self.padding_rows,
            "scores are no numbers, so those rewards are NULL": self.bad_scores,
            "lines or spans could not be read": self.problems,
        }
        imported = f"Imported {target.new_rollouts:,} rollouts ({target.new_spans:,} spans) into {target.path}."
        return " ".join([imported, *(f"{count:,} {note}." for note, count in notes.items() if count)])

    def _read_file(self, file: Path, place: str) -> None:
        if is_console_name(file.name) and self.metrics.read_console(file):
            return
        name = f"{file.absolute().parent.name}/{file.name}"
        dump = DumpReader(file, name, self._target, self._validate)
        damage: list[Damage] = []
        damaged, is_ours, is_foreign = 0, False, False
        for item in read_values(file):
            self._progress(f"{place}, {name}, line {item.line:,}: {self._target.new_rollouts:,} rollouts imported")
            if isinstance(item, Damage):
                found = [item]
            elif any(known(item.value) for known in (is_otlp, is_dump_row, is_atif, is_session_dump, is_log_row)):
                is_ours, found = True, [Damage(item.line, problem) for problem in self._take(item, file, dump, name)]
            else:
                is_foreign, found = True, [Damage(item.line, _FOREIGN)]
            damaged += sum(not problem.is_unfinished for problem in found)
            damage += found[: REPORTS_FOR_A_FILE - len(damage)]
            if damaged > MAX_FOREIGN_LINES and not is_ours:
                break
        if not (is_ours or _FILE.fullmatch(file.name)) and (
            is_console_name(file.name) or self.metrics.read_console(file)  # Other programs' logs are no damage.
        ):
            return
        dump.finish()
        self._report_scores(file, dump.bad_scores)
        self.padding_rows += dump.padding_rows
        self.rows_of_other_kind += dump.rows_of_other_kind
        self.problems += damaged if is_ours or not is_foreign else 0  # A config beside the dumps is no damage.
        if not is_ours and (is_foreign or damaged > 1):
            self._warn(f"{file}, line {damage[0].line}: {damage[0].problem}. The file is left out. Give {_FORMATS}.")
            return
        for line, problem, is_unfinished in damage:
            note = "it is half-written. Import again once it is complete" if is_unfinished else problem
            self._warn(f"{file}, line {line}: left out, because {note}.")
        if damaged > len(damage):
            self._warn(f"{file}: {damaged - len(damage):,} more are left out.")

    def _report_scores(self, file: Path, lines: list[int]) -> None:
        if lines:
            self.bad_scores += len(lines)
            more = f" So it is on {len(lines) - 1:,} more lines." * (len(lines) > 1)
            self._warn(
                f"{file}, line {lines[0]}: the score is not a number, so the reward is NULL.{more} "
                "Have the reward function return a number."
            )

    def _take(self, entry: Entry, file: Path, dump: DumpReader, name: str) -> list[str]:
        """Returns what is wrong with it."""
        problems = []
        if is_otlp(entry.value):
            for span in read_spans(entry.value, name, entry.line):
                if isinstance(span, str):
                    problems.append(span)
                else:
                    self._traces.add(span)
        else:
            try:
                if is_dump_row(entry.value):
                    dump.add(entry)
                elif is_log_row(entry.value):
                    self.metrics.add_row(entry.value)
                elif is_atif(entry.value):
                    self._atif.add(file, entry)
                elif not self._sessions.add(file, entry):
                    self._report_scores(file, [entry.line])
            except ValueError as error:
                problems.append(str(error))
        return problems
