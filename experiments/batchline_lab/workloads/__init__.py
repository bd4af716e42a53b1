"""The requests of a run: synthetic, or read from a trace."""
