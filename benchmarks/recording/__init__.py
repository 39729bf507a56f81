"""The parts of benchmarks/recorder_cost.py."""
