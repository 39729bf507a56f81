"""Builds an environment for each supported verl and runs the contract tests in it.

    python tests/versions/run.py [VERSION ...] [-- PYTEST ARGUMENT ...]

Each environment lies over the one that runs this script, so torch and Ray are not installed again. It adds verl,
whatever verl pins differently, and the Python files of the vLLM that this verl pins. No GPU is needed.
"""

import hashlib
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENTS = ROOT / ".versions_cache"
VLLM_OF_VERL = {"0.7.1": "0.12.0", "0.8.0": "0.12.0", "0.9.0": "0.24.0", "0.9.1": "0.24.0"}
WITH_NUMPY_1 = ("0.7.1", "0.8.0")
CONTRACT_TESTS = [
    "tests/versions",
    "tests/integrations/verl/doctor",
    "--deselect=tests/integrations/verl/doctor/test_doctor.py::TestBeyondTheUsualMistakes",
    "tests/integrations/vllm",
    "tests/integrations/verl/test_formats.py",
    "tests/integrations/verl/test_mcp_in_verl.py",
    "tests/integrations/verl/test_mcp_schemas.py",
    "tests/integrations/verl/test_worker.py",
]
# What vLLM's API server does not import, or what the dev environment has in a build for the CPU.
NOT_NEEDED = (
    "fastsafetensors", "flashinfer", "humming", "numba", "nvidia", "opencv", "opentelemetry", "quack",
    "ray", "tilelang", "tokenspeed", "torch",
)  # fmt: skip
# These would bring a CUDA build of Triton or torch with them.
WITHOUT_DEPENDENCIES = ("compressed-tensors", "xgrammar")


def build(version: str) -> Path:
    """The environment's Python. It is built again when its recipe has changed."""
    home = ENVIRONMENTS / f"verl-{version}"
    python, stamp = home / "bin/python", home / "built-by"
    recipe = hashlib.sha256(repr((VLLM_OF_VERL[version], NOT_NEEDED, sys.prefix)).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == recipe:
        return python

    def pip(*arguments: object) -> None:
        subprocess.run([python, "-m", "pip", "--quiet", *map(str, arguments)], check=True)

    print(f"Building {home}", flush=True)
    venv.create(home, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    (packages / "dev.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    with tempfile.TemporaryDirectory() as downloads:
        pip("download", "--no-deps", "--dest", downloads, f"vllm=={VLLM_OF_VERL[version]}")
        with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
            wheel.extractall(packages, [name for name in wheel.namelist() if not name.endswith((".so", ".cubin"))])
    needed = [
        requirement
        for requirement in map(Requirement, Distribution.at(next(packages.glob("vllm-*.dist-info"))).requires)
        if not requirement.name.startswith(NOT_NEEDED) and (not requirement.marker or requirement.marker.evaluate())
    ]
    for requirement in needed:
        requirement.extras.clear()
    alone = [requirement for requirement in needed if requirement.name in WITHOUT_DEPENDENCIES]
    if version in WITH_NUMPY_1:
        needed.append(Requirement("pyarrow<26"))  # Later ones need NumPy 2, and do not tell pip.
    install = ("install", "--no-warn-conflicts", "--no-compile")
    pip(*install, "--constraint", ROOT / "constraints.txt", f"verl=={version}", "uvloop", *set(needed) - set(alone))
    pip(*install, "--no-deps", *alone, "xgrammar<=0.2.1")  # A later one needs a newer tvm-ffi than vLLM pins.
    stamp.write_text(recipe)
    return python


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    versions, for_pytest = arguments[:split] or list(VLLM_OF_VERL), arguments[split + 1 :]
    if unknown := [version for version in versions if version not in VLLM_OF_VERL]:
        sys.exit(f"There is no environment for verl {unknown[0]}. Choose from {', '.join(VLLM_OF_VERL)}.")
    statuses = {}
    for version in versions:
        command = [build(version), "-m", "pytest", "-m", "", *CONTRACT_TESTS, *for_pytest]
        statuses[version] = subprocess.run(command, cwd=ROOT).returncode
    for version, status in statuses.items():
        print(f"verl {version} with vLLM {VLLM_OF_VERL[version]}: {'FAILED' if status else 'passed'}")
    return max(statuses.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
