"""The decoder as mathematics: its layers, operations and weights."""
