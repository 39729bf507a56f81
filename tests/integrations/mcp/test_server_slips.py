"""Slips in an mcpServers file that would otherwise be read as something else."""

import json

import pytest

from rollscope.integrations.errors import ConfigError
from rollscope.integrations.mcp.servers import load_servers

URL = {"url": "http://127.0.0.1:1/mcp"}


def load(tmp_path, **servers):
    (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    return load_servers(tmp_path / "servers.json")


@pytest.mark.parametrize(("key", "meant"), [("Headers", "headers"), ("header", "headers"), ("authToken", "auth_token")])
def test_a_key_that_is_nearly_a_setting_is_refused(tmp_path, key, meant):
    with pytest.raises(ConfigError, match=f'mcpServers.one.{key} is not a setting. Did you mean "{meant}"'):
        load(tmp_path, one=URL | {key: {}})


def test_other_clients_keys_pass_and_a_switch_may_be_text(tmp_path):
    others = dict.fromkeys(
        ["alwaysAllow", "autoApprove", "disabledTools", "envFile", "oauth", "timeout", "transportType"]
    )
    servers = load(tmp_path, on=URL | others, off=URL | {"disabled": "True"}, zero=URL | {"enabled": 0})
    assert [server.name for server in servers] == ["on"]
