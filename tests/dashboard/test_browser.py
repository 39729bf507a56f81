"""The dashboard in a real Chromium."""

import shutil

import psutil
import pytest
from playwright.sync_api import expect

from rollscope.tracer import Recorder
from support.browser import dashboard
from support.runs import byte_tokenizer, record_rollout

TOKENIZER = byte_tokenizer()


def ids(text):
    return TOKENIZER.encode(text).ids


@pytest.fixture
def recorder(run):
    return Recorder(run, tokenizer=TOKENIZER, stuck_after=1)


@pytest.fixture
def url(recorder, run):
    with dashboard(run.parent.parent) as address:
        yield address


def test_the_live_page_follows_a_stuck_call_from_start_to_end(page, url, recorder):
    page.goto(url)
    expect(page.get_by_text("No call is stuck")).to_be_visible()

    recorder.expect(2, step=1)
    record_rollout(recorder)
    with recorder.trajectory("agent", step=1) as trajectory, trajectory.tool_call("search", {"q": "lakes"}):
        card = page.locator("[class*=st-key-stuck]")
        expect(card).to_contain_text("search")
        expect(card).to_contain_text('{"q":"lakes"}')
        expect(card).to_contain_text("open for")
        expect(card.get_by_role("link")).to_have_attribute("href", f"replay?trajectory={trajectory.id}")
        for path in ("/rollouts", "/replay", "/"):
            page.goto(url + path)
            expect(page.get_by_text("1 stuck call")).to_be_visible()
        expect(page.get_by_text("1 of 2 rollouts finished")).to_be_visible()
    expect(page.get_by_text("No call is stuck")).to_be_visible()
    expect(page.get_by_text("2 of 2 rollouts finished")).to_be_visible()
    expect(page.locator(".js-plotly-plot")).to_have_count(5)

    recorder.losses.add("something was dropped", 3)
    expect(page.get_by_text("3 x something was dropped")).to_be_visible()


def test_a_replay_grows_steps_and_survives_a_reload(page, url, recorder):
    with recorder.trajectory("agent", step=1) as trajectory:
        with trajectory.turn(ids("The question. ")) as turn:
            turn.generated(ids("First reply."))
        recorder.flush()
        page.goto(f"{url}/replay?trajectory={trajectory.id}")
        expect(page.get_by_text("First reply.")).to_be_visible()

        with trajectory.tool_call("search", "{}") as call:
            call.returned("A long result, uncut", metadata={"deep_key": 1})
            call.will_show("A long result...")
        with trajectory.turn(ids("A summary. A long result...")) as turn:
            turn.generated(ids("Second reply."))
        expect(page.get_by_text("A long result, uncut")).to_be_visible()
        expect(page.get_by_text("A long result...", exact=True)).to_be_visible()
    expect(page.get_by_text("end unknown")).to_be_visible()
    page.get_by_text("Raw metadata of the tool call").click()
    expect(page.get_by_text("deep_key")).to_be_visible()

    page.get_by_role("button", name="Next").click()
    for _ in range(2):
        expect(page.get_by_text("Second reply.")).to_be_visible()
        expect(page.get_by_text("Context compressed before this turn")).to_be_visible()
        page.reload()
    page.get_by_role("tab", name="What it replaced").click()
    expect(page.get_by_text("The question. First reply.")).to_be_visible()
    page.get_by_role("button", name="Previous").click()
    expect(page.get_by_text("A long result, uncut")).to_be_visible()


def test_rollouts_are_filtered_and_open_their_replay(page, url, recorder):
    for step in (1, 1, 2):
        newest = record_rollout(recorder, step=step)
    page.goto(f"{url}/rollouts")
    expect(page.get_by_text("3 rollouts,")).to_be_visible()
    page.get_by_role("combobox", name="Step").click()
    page.get_by_role("option", name="2").click()
    expect(page.get_by_text("1 rollout,")).to_be_visible()
    page.reload()
    expect(page.get_by_text("1 rollout,")).to_be_visible()
    expect(page.get_by_test_id("glide-cell-0-0")).to_have_text(f"replay?trajectory={newest.id}")


def test_recorded_markup_stays_text_and_no_page_fetches_anything_else(page, url, recorder):
    markup = f"![x]({url}/planted.png) <img src='{url}/planted.png'> __init__ :red[x]"
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with recorder.trajectory(markup, step=1, group_id=markup, **{markup: markup}) as trajectory:
        trajectory.end_reason = markup
        trajectory.compression(markup).end()
        with trajectory.turn(ids(markup)) as turn:
            turn.generated(ids(markup), **{markup: markup})
        with trajectory.tool_call(markup, markup) as call:
            call.returned(markup, metadata={markup: markup})
            call.fail(ValueError(markup), markup)
    recorder.trajectory("agent").tool_call(markup, markup)
    recorder.losses.add(markup)

    for path, least in {"": 2, "/rollouts": 1, f"/replay?trajectory={trajectory.id}": 8}.items():
        page.goto(url + path)
        expect(page.get_by_text(markup[:8]).nth(least - 1)).to_be_attached()
        page.wait_for_load_state("networkidle")
    expect(page.get_by_text(markup, exact=True).first).to_be_visible()
    assert [request for request in requests if "planted" in request or not request.startswith(url)] == []


def test_a_stale_link_and_a_deleted_run_are_explained(page, url, recorder, run):
    page.goto(f"{url}/replay?trajectory=gone")
    expect(page.get_by_text("no rollout with this id")).to_be_visible()
    recorder.close()
    shutil.rmtree(run)
    page.goto(url)
    expect(page.get_by_text("The runs cannot be read").first).to_be_visible()
    expect(page.get_by_test_id("stException")).to_have_count(0)


def test_it_listens_on_loopback_only(url):
    port = int(url.rpartition(":")[2])
    sockets = [socket for child in psutil.Process().children() for socket in child.net_connections()]
    assert [socket.laddr.ip for socket in sockets if socket.status == "LISTEN" and socket.laddr.port == port] == [
        "127.0.0.1"
    ]
