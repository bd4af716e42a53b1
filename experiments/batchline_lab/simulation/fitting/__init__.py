"""Fits profiles and overheads to measurements. No sweep imports this package."""
