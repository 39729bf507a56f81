"""Runs the demo and photographs the dashboard while it trains: `make screenshots`."""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect

from rollscope.demo.runner import free_port, is_listening
from support.browser import open_page
from support.runs import eventually, rows

IMAGES = Path(__file__).parent.parent / "docs" / "images"
TRAINING_PATIENCE = 600


def main() -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as runs, open_page(viewport={"width": 1280, "height": 800}) as page:
        demo = subprocess.Popen([sys.executable, "-m", "rollscope.cli", "demo", "--dir", runs, "--port", str(port)])
        try:
            eventually(lambda: is_listening(port))
            page.goto(url)
            expect(page.get_by_text("1 stuck call")).to_be_visible(timeout=TRAINING_PATIENCE * 1000)
            expect(page.get_by_text("15 of 16 rollouts finished")).to_be_visible()
            photograph(page, "live")

            query = """SELECT trajectory_id, turn FROM compressions JOIN tool_calls USING (trajectory_id, turn)
                       WHERE tool_calls.status = 'ok' ORDER BY turn, result LIKE '%goal%' DESC LIMIT 1"""
            (found,) = rows(runs, query)
            page.goto(f"{url}/replay?trajectory={found['trajectory_id']}&turn={found['turn']}")
            expect(page.get_by_text("Context compressed before this turn")).to_be_visible()
            photograph(page, "replay")
        finally:
            demo.send_signal(signal.SIGINT)
            demo.wait()


def photograph(page, name: str) -> None:
    time.sleep(3)  # for the charts and tables, which are drawn after the text
    page.screenshot(path=IMAGES / f"{name}.png")


if __name__ == "__main__":
    main()
