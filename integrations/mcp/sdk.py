"""Checks that the installed MCP SDK is one that the rest of this package can be imported on."""

from importlib.metadata import PackageNotFoundError, version

from rollscope.integrations.errors import ConfigError

FASTMCP = "fastmcp>=4.2,<5"
_MAJOR_VERSIONS = {"mcp": "2", "fastmcp": "4"}


def require_sdk() -> None:
    """verl's lock file pins mcp 1 for vLLM, and `uv run` puts that back at every launch."""
    installed = {name: _version(name) for name in _MAJOR_VERSIONS}
    if any(installed[name].partition(".")[0] != major for name, major in _MAJOR_VERSIONS.items()):
        found = " and ".join(f"{name} {number}" if number else f"no {name}" for name, number in installed.items())
        # Unpinned, fastmcp brings a newer OpenTelemetry API, on which the installed SDK does not import.
        pin = f"opentelemetry-api=={_version('opentelemetry-sdk')}"
        raise ConfigError(
            f"MCP tools need fastmcp 4 and mcp 2, and this environment has {found}. On every node, run: "
            f"pip install '{FASTMCP}' {pin}\n`uv run` undoes that, so if you launch with it, add --with '{FASTMCP}' "
            f"--with {pin} to it instead, and to ray_kwargs.ray_init.runtime_env.py_executable."
        )


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return ""
