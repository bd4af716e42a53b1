"""A cost model stands in for the GPU, on a virtual clock. Nothing here loads torch."""
