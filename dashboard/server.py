"""Starts Streamlit with settings that are safe for recorded data, which its defaults are not."""

import os
from pathlib import Path

import streamlit as st

DIRECTORY_VARIABLE = "ROLLSCOPE_UI_DIR"


def serve(directory: Path, port: int) -> None:
    os.environ[DIRECTORY_VARIABLE] = str(directory.expanduser().absolute())
    print(f"rollscope: the dashboard is at http://127.0.0.1:{port}", flush=True)
    st.App(Path(__file__).with_name("app.py")).run(
        config={
            "server.address": "127.0.0.1",
            "server.port": port,
            "server.allowedHosts": ["127.0.0.1", "localhost"],  # against DNS rebinding
            "server.headless": True,
            "server.fileWatcherType": "none",
            "browser.gatherUsageStats": False,
            "client.showErrorLinks": False,
            "client.toolbarMode": "viewer",
            "logger.hideWelcomeMessage": True,
            "runner.magicEnabled": False,
            "theme.light.primaryColor": "#2563eb",
            "theme.dark.primaryColor": "#60a5fa",
            "theme.baseFontSize": 15,
        }
    )
