"""Calibrates the simulator on this machine. It needs torch, which the simulator never loads."""
