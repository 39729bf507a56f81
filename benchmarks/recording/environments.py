"""The peers' own Python environments, so that their pins never touch rollscope's."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

HOME = Path(sys.prefix) / "peers"
REQUIREMENTS = {
    "mlflow": ["mlflow==3.18.2"],
    "phoenix": ["arize-phoenix==20.26.1", "opentelemetry-sdk==1.44.0", "setuptools<80"],
}
NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
    "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    "PHOENIX_TELEMETRY_ENABLED": "false",
}


def python_of(peer):
    """Builds the environment the first time."""
    folder = HOME / peer
    python, stamp = folder / "bin/python", folder / "installed.txt"
    if not stamp.exists() or stamp.read_text().split() != REQUIREMENTS[peer]:
        print(f"Installing {peer} into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True, clear=True)
        if peer == "mlflow":  # It runs inside verl's worker, so it is layered over this environment.
            (own_packages,) = folder.glob("lib/*/site-packages")
            (own_packages / "base.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[peer]], check=True)
        stamp.write_text(" ".join(REQUIREMENTS[peer]))
    return python
