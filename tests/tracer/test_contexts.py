"""Turns find their place in the rollout's tree, and the audit works within it."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from rollscope.tracer.format.records import TurnRow
from rollscope.tracer.tokens.contexts import ContextTree, Request
from rollscope.tracer.tokens.deltas import pack
from support.runs import tuples

START, END = 1, 2
ROLES = {"system": 3, "user": 4, "assistant": 5}
_words = {}


def words(text):
    return [_words.setdefault(word, 100 + len(_words)) for word in text.split()]


def prompt(*messages):
    """Each message is "role: text"."""
    parts = (message.split(": ", 1) for message in messages)
    return [token for role, text in parts for token in (START, ROLES[role], *words(text), END)] + [START, 5]


TASK = "system: you are a careful pilot of small boats", "user: bring the cargo to the far harbour"
FIRST, SECOND = "first I will read the chart and the tide table", "then we leave at dawn by the north channel"
ONE = (*TASK, f"assistant: {FIRST}", "user: high water is at six")
TWO = (*ONE, f"assistant: {SECOND}", "user: the wind has turned")
JUDGE = "system: grade a plan from one to ten and say nothing else", f"user: {SECOND}"


def place_after_two_turns(messages, request_ids=("lead", "lead"), **request):
    tree = ContextTree()
    for earlier, reply, request_id in zip((TASK, ONE), (FIRST, SECOND), request_ids, strict=True):
        tree.add(row := TurnRow(), prompt(*earlier), Request(request_id=request_id, temperature=1))
        output = [*words(reply), END]
        row.output_ids, row.output_tokens = pack("i", output), len(output)
        tree.contexts[0].window.extend(output)
    placement = tree.add(row := TurnRow(), prompt(*messages), Request(**{"temperature": 1} | request))
    return row.context, placement.parent and placement.parent.turn, placement.is_rewrite


CONTINUES, REWRITES, BRANCHES, FORKS, IS_NEW = (
    (0, 1, False),
    (0, 1, True),
    (1, 0, False),
    (1, 1, False),
    (1, None, False),
)


@pytest.mark.parametrize(
    ("messages", "under_the_same_id", "under_another_id"),
    [
        pytest.param(TWO, CONTINUES, FORKS, id="the next turn"),
        pytest.param(ONE, BRANCHES, BRANCHES, id="a retry"),
        pytest.param(TASK, IS_NEW, IS_NEW, id="a retry from the start"),
        pytest.param((*ONE[:3], "user: high water is at seven"), BRANCHES, BRANCHES, id="a branch"),
        pytest.param(("user: count the crates in the hold",), IS_NEW, IS_NEW, id="a sub-agent"),
        pytest.param((*TASK, "user: so far all is well"), REWRITES, IS_NEW, id="a summary"),
        pytest.param(TWO[-3:], REWRITES, IS_NEW, id="a sliding window, or a critic"),
        pytest.param((*ONE[:3], "user: removed", *TWO[-2:]), REWRITES, REWRITES, id="a result removed"),
        pytest.param((*ONE, "assistant: north channel", TWO[-1]), REWRITES, REWRITES, id="reasoning stripped"),
        pytest.param((f"user: your notes say {SECOND}",), REWRITES, IS_NEW, id="only its own summary"),
    ],
)
def test_where_a_prompt_is_placed(messages, under_the_same_id, under_another_id):
    assert place_after_two_turns(messages, request_id="lead") == under_the_same_id
    assert place_after_two_turns(messages, request_id="other") == under_another_id


def test_a_judge_is_told_apart_by_its_temperature_even_under_the_same_id():
    assert place_after_two_turns(JUDGE, request_id="lead", temperature=0) == IS_NEW


def test_a_loop_that_takes_a_new_id_for_each_turn_stays_in_its_context():
    assert place_after_two_turns(TWO, "ab", request_id="c") == CONTINUES
    assert place_after_two_turns((*TASK, f"user: {SECOND}"), "ab", request_id="c") == REWRITES
    assert place_after_two_turns(TWO[-3:], "ab", request_id="c") == REWRITES
    assert place_after_two_turns(JUDGE, "ab", request_id="c") == IS_NEW


def say(trajectory, ids, output, **options):
    with trajectory.turn(ids, **options) as turn:
        turn.generated(output)
    return ids + output


def test_a_name_overrules_the_ids(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        history = say(trajectory, prompt(*TASK), [7, 8, END], context="pilot")
        with trajectory.context("critic"):
            say(trajectory, [*history, 9], [6, END])
        say(trajectory, prompt(*JUDGE), [6, END], context="pilot")
    query = "SELECT context, context_name, turns_back FROM stored.turns ORDER BY turn"
    assert tuples(run, query) == [(0, "pilot", 0), (1, "critic", 1), (0, "pilot", 2)]
    assert tuples(run, "SELECT turn, kind FROM compressions") == [(2, "undeclared")]


def test_a_declared_compression_waits_for_its_own_context(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        say(trajectory, prompt(*TASK), [7, 8, END], context="pilot")
        helper = say(trajectory, prompt(*JUDGE), [6, END], context="helper")
        trajectory.compression("summary", context="pilot").end()
        say(trajectory, [*helper, 9], [6, END], context="helper")
        say(trajectory, prompt("user: go on"), [7, END], context="pilot")
    assert tuples(run, "SELECT turn, kind, status FROM compressions") == [(3, "summary", "ok")]


def test_the_turn_that_writes_a_summary_is_not_the_one_that_sees_it(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        say(trajectory, prompt(*TASK), [7, 8, END])
        with trajectory.compression("summary"):
            say(trajectory, prompt("user: sum this voyage up in a line"), [6, END])
        say(trajectory, prompt("user: go on"), [7, END])
    assert tuples(run, "SELECT context FROM turns ORDER BY turn") == [(0,), (1,), (0,)]
    assert tuples(run, "SELECT turn, kind FROM compressions") == [(2, "summary")]


def test_a_sub_agent_inside_a_tool_call_has_its_own_calls(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        say(trajectory, prompt(*TASK), [7, 8, END])
        with trajectory.tool_call("delegate") as outer:
            say(trajectory, prompt(*TASK, "user: only the first leg"), [6, END])
            trajectory.tool_call("sound").end()
        trajectory.tool_call("log").end()
    assert tuples(run, "SELECT tool, turn FROM tool_calls ORDER BY 1") == [("delegate", 0), ("log", 0), ("sound", 1)]
    inside = f"SELECT kind FROM spans WHERE parent_span_id = '{outer.row.span_id}' ORDER BY 1"
    assert tuples(run, inside) == [("generate",), ("tool",)]
    assert tuples(run, "FROM compressions") == []


def test_twins_without_ids_keep_their_own_contexts(recorder, run):
    with recorder.trajectory("agent") as trajectory:
        for ids in (prompt(*TASK), [*prompt(*TASK), 7, 8, END, 9]):
            for turn in [trajectory.turn(ids) for _ in range(2)]:
                turn.generated([7, 8, END])
                turn.end()
    assert tuples(run, "SELECT count(*) FROM turns GROUP BY context") == [(2,), (2,)]


def test_sub_agents_in_threads(recorder, run):
    def helper(number):
        history, prompts = [1000 + number] * 20, []
        for step in range(20):
            prompts.append(history)
            history = [*say(trajectory, history, [number, step, END], request_id=number), 9]
        return prompts

    with recorder.trajectory("agent") as trajectory, ThreadPoolExecutor(4) as pool:
        sent = [ids for prompts in pool.map(helper, range(4)) for ids in prompts]
    assert sorted(ids for (ids,) in tuples(run, "SELECT prompt_ids FROM prompts")) == sorted(sent)
    assert tuples(run, "SELECT count(*) FROM turns GROUP BY context") == [(20,)] * 4


def grow_tree(trajectory, rng):
    """Every turn's prompt, and the ids and mask of the conversation that trains. Replies may begin alike."""
    fresh, prompts = count(1000), []

    def text(least):
        return [next(fresh) for _ in range(rng.randint(least, least + 4))]

    def turn(ids, mask, request_id):
        prompts.append(ids)
        reply = [7] * rng.randint(0, 2) + text(3) + [END]
        return say(trajectory, ids, reply, request_id=request_id), mask + [1] * len(reply)

    def converse(depth):
        ids, mask, request_id = [START, *text(12)], [], next(fresh)
        for _ in range(rng.randint(1, 3)):
            for _ in range(rng.choice([0, 0, 1, 2])):  # retries, some of which go on for a turn
                lost, _ = turn(ids, mask, rng.choice([request_id, next(fresh)]))
                if rng.random() < 0.3:
                    turn(lost + text(1), mask, next(fresh))
            ids, mask = turn(ids, mask, request_id)
            finished = ids, mask
            for _ in range(rng.choice([0, 0, 2]) * (depth < 2)):
                converse(depth + 1)
            observation = text(1)
            ids, mask = ids + observation, mask + [0] * len(observation)
        return finished

    def explore(ids, mask):
        """A search that keeps any one of its leaves."""
        leaves = [turn(ids + (step := text(1)), mask + [0] * len(step), next(fresh)) for _ in range(rng.randint(2, 3))]
        return rng.choice(leaves)

    ids, mask = converse(0)
    for _ in range(rng.randint(0, 2)):
        ids, mask = explore(ids, mask)
    return prompts, ids, mask


def test_a_mask_fault_planted_in_a_random_tree_is_found_at_its_token(recorder, run):
    rng, expected, sent = random.Random(0), [], {}
    for number in range(300):
        with recorder.trajectory("agent") as trajectory:
            prompts, ids, mask = grow_tree(trajectory, rng)
            offset, place = len(ids) - len(mask), rng.randrange(len(mask))
            # Without a tokenizer, a reply's last two tokens may be a token builder's to replace.
            is_exempt = mask[place] and 0 in mask[place + 1 : place + 3]
            if number % 3 and not is_exempt:
                kind = "generated_not_trained" if mask[place] else "trained_not_generated"
                expected.append((trajectory.id, kind, offset + place))
                mask[place] ^= 1
            trajectory.sequence(ids[:offset], ids[offset:], mask)
        sent |= {(trajectory.id, turn): ids for turn, ids in enumerate(prompts)}

    assert sorted(tuples(run, "SELECT trajectory_id, kind, token FROM findings")) == sorted(expected)
    assert len(expected) > 150
    assert {row[:2]: row[2] for row in tuples(run, "SELECT trajectory_id, turn, prompt_ids FROM prompts")} == sent
    assert tuples(run, "FROM compressions") == []


def test_what_the_audit_expects_of_a_context(recorder, run):
    def rollout(name):
        return recorder.trajectory(name)

    opening = prompt(*TASK)
    with rollout("forgets its last reply") as trajectory:
        say(trajectory, [*say(trajectory, opening, [7, 8, END]), 9], [6, 6, END])
        trajectory.sequence(opening, [7, 8, END], [1, 1, 1])
    with rollout("starts again with the same first reply") as trajectory:
        say(trajectory, [*say(trajectory, opening, [7, 8, END]), 9], [6, 6, END])
        say(trajectory, [*say(trajectory, opening, [7, 8, END]), 9], [5, 5, END])
        trajectory.sequence(opening, [7, 8, END, 9, 5, 5, END], [1, 1, 1, 0, 1, 1, 1])
    with rollout("trains two siblings that begin alike") as trajectory:
        for reply in ([7, 7, 8, END], [7, 7, 6, END]):
            say(trajectory, opening, reply)
        for reply in ([7, 7, 8, END], [7, 7, 6, END]):
            trajectory.sequence(opening, reply, [1] * 4)
    with rollout("takes a reply back") as trajectory:
        say(trajectory, opening, [7, 8, END])
        trajectory.compression("rollback").end()
        say(trajectory, retold := [*opening[:-1], 4, 9, END, START, 5], [6, END])
        trajectory.sequence(retold, [6, END], [1, 1])
    with rollout("trains what another server wrote") as trajectory:
        say(trajectory, prompt(*JUDGE), [7, 8, 7, 8, END])
        trajectory.sequence(opening, [6, 9, 6], [1, 1, 1])
    with rollout("trains under another prompt") as trajectory:
        say(trajectory, opening, [7, 8, END])
        trajectory.sequence(opening[3:], [7, 8, END], [1, 1, 1])
    for name, limit in (("is cut at the limit", 2), ("is cut before the limit", 3)):
        with rollout(name) as trajectory:
            say(trajectory, opening, [7, 8, 6, END])
            trajectory.sequence(opening, [7, 8], [1, 1], response_limit=limit)
            trajectory.end_reason = "response_length"
    with rollout("runs the call of one candidate") as trajectory:
        for reply in ([7, 8, END], [7, 6, END]):
            say(trajectory, opening, reply)
            trajectory.current_turn.wrote_call("sound")
        trajectory.tool_call("sound").end()
        trajectory.sequence(opening, reply, [1] * 3)
    with rollout("never runs its call") as trajectory:
        say(trajectory, opening, [7, END])
        trajectory.current_turn.wrote_call("sound")
        trajectory.sequence(opening, [7, END], [1, 1])
    with rollout("is masked on purpose") as trajectory:
        say(trajectory, opening, [7, END])
        trajectory.sequence(opening, [7, END], [0, 0], masked="unfinished")

    assert tuples(run, "SELECT agent, kind FROM findings JOIN trajectories USING (trajectory_id) ORDER BY ALL") == [
        ("forgets its last reply", "generated_not_trained"),
        ("is cut before the limit", "generated_not_trained"),
        ("never runs its call", "dropped_call"),
        ("takes a reply back", "rolled_back"),
        ("trains under another prompt", "trained_not_generated"),
        ("trains what another server wrote", "not_audited"),
    ]
