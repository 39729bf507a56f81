"""Episodes by a careless player, from which the demo's model learns enough for RL to have something to improve."""

import json
import random

from rollscope.demo.lake import ICE, STEPS, distances_to_goal, task

MAX_TURNS = 10
PLACEHOLDER = "[Compressed]"
RANDOM_MOVES = 0.3
SLIPS = 0.05  # calls that fail, so that the dashboard has some to show
GIVING_UP = 0.03  # in each turn
GAVE_UP = "I have not reached the goal."

_DISTANCES = distances_to_goal()


def play(rng: random.Random, giving_up: float = 0.0) -> list[dict[str, str]]:
    cell = rng.choice(ICE)
    messages = [{"role": "user", "content": task(cell)}]
    while cell.is_ice and len(messages) < 2 * MAX_TURNS:
        if giving_up and rng.random() < giving_up:
            return [*messages, {"role": "assistant", "content": GAVE_UP}]
        direction = min(STEPS, key=lambda step: _DISTANCES.get(cell.after(step), len(ICE)))
        if rng.random() < RANDOM_MOVES:
            direction = rng.choice(list(STEPS))
        if rng.random() < SLIPS:
            direction, observation = "north", "Error: Go up, down, left or right."
        else:
            cell = cell.after(direction)
            observation = cell.describe()
        call = json.dumps({"name": "move", "arguments": {"direction": direction}})
        messages.append({"role": "assistant", "content": f"<tool_call>{call}</tool_call>"})
        messages.append({"role": "tool", "content": observation})
    if not cell.is_ice:
        messages.append({"role": "assistant", "content": "I made it." if cell.is_goal else "I fell in."})
    return messages
