"""The kernels' microbenchmarks, which `pytest bench` and the GPU suite both run."""
