"""The page that tells the story, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from support.browser import dashboard, page  # noqa: F401
from support.planted_runs import PlantedRun, Words

HOSTILE = "<img src=x onerror=alert(1)>"
WORDS = Words(("shell", "tests", "notes"), ("a", "b", "c"), "Hmm.", HOSTILE, "", "refused", "again", "####", "", "lr")


@pytest.mark.slow
def test_the_overview_leads_to_the_story_and_the_story_to_its_evidence(tmp_path, page):  # noqa: F811
    size = {"steps": 24, "onset": 10, "ramp": 5, "groups": 6, "size": 6, "strength": 0.8, "is_learning": False}
    PlantedRun("leak", 0, [WORDS], **size).write(tmp_path / "p/leak")
    with dashboard(tmp_path) as url:
        page.goto(url)
        expect(page.locator(".notice", has_text="Reward rose from")).to_contain_text(HOSTILE)
        page.get_by_role("link", name="See the evidence").click()
        story = page.locator(".story").first
        expect(story.locator(".js-plotly-plot")).to_have_count(2)
        expect(story.locator("mark")).to_have_text([HOSTILE] * 3)
        expect(page.get_by_text("never solved").first).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Download every prompt").click()
        assert download.value.path().read_text().startswith("run,sample_index,data_source,status")
        story.locator(".quote a").first.click()
        expect(page).to_have_url(re.compile("/replay"))
        expect(page.locator("mark").first).to_have_text(HOSTILE)

        page.goto(f"{url}/explain?against_steps=1:9")
        expect(page.locator(".story").first).to_contain_text("against 0% in steps 1 to 9")
        page.goto(f"{url}/explain?steps=soon")
        expect(page.get_by_text("as in 30:60")).to_be_visible()
