"""Triton: one kernel and its launcher per file, and the pieces that they share."""
