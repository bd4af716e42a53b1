"""Measures the simulator's errors. No sweep imports this package."""
