"""CUDA graphs of whole steps: their shapes, their static buffers, and capture and replay."""
from batchline.runtime.graphs.runner import Forward as Forward  # MOVED
