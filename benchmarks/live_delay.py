"""How long a record takes to appear on the live page in Chromium: PYTHONPATH=tests python benchmarks/live_delay.py"""

import random
import statistics
import tempfile
import time

from rollscope.tracer import Recorder
from support.browser import dashboard, open_page
from support.runs import record_rollout

RECORDS = 20


def main():
    rng, delays = random.Random(0), []
    with tempfile.TemporaryDirectory() as run, Recorder(run) as recorder, dashboard(run) as url, open_page() as page:
        page.goto(url)
        for count in range(1, RECORDS + 2):
            time.sleep(rng.random())  # so that records fall anywhere between two refreshes
            started = time.monotonic()
            record_rollout(recorder)
            page.wait_for_function("text => document.body.innerText.includes(text)", arg=f"{count} of {count} rollouts")
            delays.append(time.monotonic() - started)
            page.wait_for_selector(".js-plotly-plot .trace")  # The browser stands still while it first loads plotly.
    del delays[0]  # It includes loading the page.
    print(
        f"From record to screen, {RECORDS} times: median {statistics.median(delays):.2f} s, worst {max(delays):.2f} s"
    )


if __name__ == "__main__":
    main()
