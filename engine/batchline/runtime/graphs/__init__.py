"""CUDA graphs of whole steps: their shapes, their static buffers, and capture and replay."""
