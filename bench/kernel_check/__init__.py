"""The stages of check_kernel.py, which checks a user's file of kernels."""
