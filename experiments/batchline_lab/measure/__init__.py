"""Replays a workload on an engine, and turns its records into metrics."""
