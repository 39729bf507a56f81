"""The rules of Frozen Lake: walk from the start to the goal, and stay out of the holes."""

from dataclasses import dataclass

MAP = ("....", ".O.O", "...O", "O..G")
STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
WON = "You reached the goal."
FELL = "You fell into a hole."


@dataclass(frozen=True)
class Cell:
    row: int
    column: int

    @classmethod
    def named(cls, name: str) -> "Cell":
        return cls("ABCD".index(name[0]), int(name[1]) - 1)

    @property
    def name(self) -> str:
        return f"{'ABCD'[self.row]}{self.column + 1}"

    @property
    def is_goal(self) -> bool:
        return MAP[self.row][self.column] == "G"

    @property
    def is_ice(self) -> bool:
        return MAP[self.row][self.column] == "."

    def after(self, direction: str) -> "Cell":
        """A step off the edge goes nowhere."""
        down, right = STEPS[direction]
        last = len(MAP) - 1
        return Cell(min(max(self.row + down, 0), last), min(max(self.column + right, 0), last))

    def describe(self) -> str:
        rows = [list(row) for row in MAP]
        rows[self.row][self.column] = "P"
        state = f"You are at {self.name}." if self.is_ice else WON if self.is_goal else FELL
        return "\n".join([*map("".join, rows), state])


ICE = [cell for row in range(4) for column in range(4) if (cell := Cell(row, column)).is_ice]


def distances_to_goal() -> dict[Cell, int]:
    distances = {Cell(3, 3): 0}
    while len(distances) <= len(ICE):
        known = dict(distances)
        for cell in ICE:
            if reachable := [known[cell.after(step)] for step in STEPS if cell.after(step) in known]:
                distances.setdefault(cell, min(reachable) + 1)
    return distances


def task(start: Cell) -> str:
    return f"Walk to the goal G, and avoid the holes O.\n{start.describe()}"
