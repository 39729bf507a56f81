from types import SimpleNamespace

import pytest
from PIL import Image

from rollscope.queries import Store
from rollscope.tracer import Recorder
from support.browser import needs_browser, new_context, open_browser
from support.episodes import TOKENIZER, Episode

STEPS = 20


@pytest.fixture
def recorder(run):
    return Recorder(run, tokenizer=TOKENIZER, stuck_after=1)


@pytest.fixture(scope="module")
def browser_context():
    """For a module only, because Playwright's event loop must be gone before any async test starts its own."""
    needs_browser()
    with open_browser() as browser:
        yield new_context(browser)


@pytest.fixture
def page(browser_context):
    """One on which nothing may go wrong, in Python or in JavaScript."""
    errors = []
    with browser_context.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error.stack))
        yield page
        assert errors == []
        assert page.get_by_test_id("stException").count() == 0


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """Two finished runs. The first has 20 steps of one prompt, and step 7 trains on one token of a tool's result."""
    directory = tmp_path_factory.mktemp("sample")
    found = SimpleNamespace(directory=directory, run="quiz/main")
    with Recorder(directory / "quiz/baseline", tokenizer=TOKENIZER) as recorder:
        for step in (1, 2):
            Episode(recorder, step=step).say("No idea.").end(0.25)
    with Recorder(directory / found.run, tokenizer=TOKENIZER) as recorder:
        for step in range(1, STEPS + 1):
            identity = {"step": step, "group_id": f"group-{step}", "sample_index": 0}
            right = Episode(recorder, rollout_n=0, **identity)
            right.call(
                "search", {"q": "Peru"}, "Lima 🦙", metadata={"hits": step}, thought="<think>Look it up.</think>"
            )
            if step == 7:
                place = right.response.index(TOKENIZER.token_to_id("L"), right.mask.index(0))
                right.mask[place] = 1
                found.planted = SimpleNamespace(id=right.id, token=len(right.prompt) + place)
            right.say("It is Lima.").end(1.0, advantage=0.5, parts={"exact": 1})
            wrong = Episode(recorder, rollout_n=1, **identity)
            wrong.call(
                "search",
                {"q": "Chile"},
                "Error",
                error=f"HTTP 429 after {step} tries",
                thought="<think>Look it up.</think>",
            )
            wrong.say("It is Santiago.").end(0.0, advantage=-0.5, end_reason="max_turns", parts={"exact": 0})

        found.rich = Episode(recorder, "Draw a map.", step=STEPS, validate=True, group_id="check", sample_index=0)
        found.rich.call("read", {"page": 1}, "A long page.\n" * 40 + "Its last line.", shown="A long page...")
        found.rich.call("draw", {}, "Here it is.", image=[Image.new("RGB", (200, 150), "teal")])
        found.rich.summarise("The page was long.").say("Done.").end(0.5)
    found.store = Store(directory)
    return found
