"""Runs the module that the first argument names, as `python -m` does, so that `ps` shows a sidecar's command."""

import runpy
import sys


def main() -> None:
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
