"""Runs a plan on a real model: batches, the KV cache, kernels, graphs and sampling."""
