"""Token statistics for each step, with Ray Data: python token_statistics.py RUN

It reads the sealed Parquet files in place, and needs nothing of rollscope.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data.aggregate import Sum

# A reply loops if fewer than this share of its runs of four tokens are distinct.
NGRAM, DISTINCT_SHARE = 4, 0.5
TOTALS = ("turns", "output_tokens", "logprob", "logprob_count", "looping_turns")


def loops(ids: np.ndarray | None) -> bool:
    if ids is None or len(ids) < NGRAM:  # A pruned or failed turn has no ids.
        return False
    ngrams = np.lib.stride_tricks.sliding_window_view(ids, NGRAM)
    return len(set(map(bytes, ngrams))) < DISTINCT_SHARE * len(ngrams)


def sum_by_step(turns: pa.Table) -> pa.Table:
    """Each batch is reduced where it was read, so only a few rows cross the network."""
    turns = turns.filter(pc.is_valid(turns["step"]))
    logprobs = turns["logprobs"].to_numpy()
    measures = pa.table(
        {
            "step": turns["step"],
            "turns": np.ones(len(turns), int),
            "output_tokens": turns["output_tokens"].fill_null(0),
            "logprob": np.array([0 if values is None else values.sum(dtype=float) for values in logprobs], float),
            "logprob_count": pc.list_value_length(turns["logprobs"]).fill_null(0),
            "looping_turns": np.array([loops(ids) for ids in turns["output_ids"].to_numpy()], int),
        }
    )
    sums = measures.group_by("step").aggregate([(name, "sum") for name in TOTALS])
    return sums.rename_columns({f"{name}_sum": name for name in TOTALS})


def token_statistics(files: list[str]) -> list[dict[str, float | None]]:
    # Without `partitioning=None`, an experiment called "lr=1e-4" would be taken for a Hive partition.
    turns = ray.data.read_parquet(files, partitioning=None)
    steps = (
        turns.select_columns(["step", "output_tokens", "output_ids", "logprobs"])
        .map_batches(sum_by_step, batch_format="pyarrow", batch_size=None)
        .groupby("step", num_partitions=1)
        .aggregate(*(Sum(name, alias_name=name) for name in TOTALS))
    )
    return [
        {
            "step": step["step"],
            "turns": step["turns"],
            "output_tokens": step["output_tokens"],
            "mean_logprob": step["logprob"] / step["logprob_count"] if step["logprob_count"] else None,
            "looping_turns": step["looping_turns"],
        }
        for step in sorted(steps.take_all(), key=lambda step: step["step"])
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("run", type=Path, metavar="RUN", help="such as rollscope-runs/PROJECT/EXPERIMENT")
    run = parser.parse_args().run.expanduser().absolute()
    if not (files := sorted(map(str, run.glob("sealed/*/turns.parquet")))):
        parser.error(f"{run} has no sealed/*/turns.parquet. Give one run, which has ended or has sealed a segment.")
    for row in token_statistics(files):
        print(json.dumps(row))
