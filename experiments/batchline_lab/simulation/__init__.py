"""A GPU cost model that stands in for the real one, on a virtual clock. Loads no torch."""
