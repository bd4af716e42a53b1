"""Triton has one mode per process, so ../test_emulator.py runs these tests in another."""

from batchline_kernels.gpu.emulation import emulated_arch

collect_ignore_glob = [] if emulated_arch() else ["test_*.py"]
