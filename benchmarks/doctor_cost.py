"""What `rollscope doctor` takes beyond importing verl, on the demo's config with its MCP server up."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollscope.demo.job import Job
from rollscope.demo.model import build_tokenizer
from rollscope.demo.runner import free_port, is_listening
from support.runs import eventually

RUNS = int(sys.argv[1]) if sys.argv[1:] else 3


def seconds(*arguments):
    """Wall and CPU."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, sum(after[:2]) - sum(before[:2])


with tempfile.TemporaryDirectory() as scratch:
    job = Job(Path(scratch), "doctor", Path(scratch, "model"), 1, free_port())
    build_tokenizer(job.model)
    job.write_inputs()
    commands = {
        "import verl": ["-c", "import verl"],
        "import verl.trainer.main_ppo": ["-c", "import verl.trainer.main_ppo"],
        "rollscope doctor": ["-m", "rollscope.cli", "doctor", *job.command()[3:]],
    }
    with subprocess.Popen([sys.executable, "-m", "rollscope.demo.lake_server", str(job.lake_port), "0"]) as lake:
        try:
            eventually(lambda: is_listening(job.lake_port))
            for name, arguments in commands.items():
                wall, cpu = map(statistics.median, zip(*(seconds(*arguments) for _ in range(RUNS)), strict=True))
                print(f"{name:30} {wall:5.1f} s, {cpu:5.1f} s of CPU")
        finally:
            lake.kill()
