"""Writes train.parquet and val.parquet: python make_dataset.py DIRECTORY"""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

RULES = (
    "You are on a frozen lake. P is you, S the start, F ice, H a hole and G the goal. "
    "Reach G without falling into a hole. Call lake_move once a turn, with LEFT, DOWN, RIGHT or UP."
)

directory = Path(sys.argv[1])
directory.mkdir(parents=True, exist_ok=True)
for name, seeds in {"train": range(1, 2049), "val": range(10_001, 10_129)}.items():
    # With no user message, the lake that the seed gives becomes the first one.
    rows = [
        {
            "data_source": "frozen_lake",
            "agent_name": "tool_agent",
            "prompt": [{"role": "system", "content": RULES}],
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": seed, "seed": seed},
        }
        for seed in seeds
    ]
    pq.write_table(pa.Table.from_pylist(rows), directory / f"{name}.parquet")
