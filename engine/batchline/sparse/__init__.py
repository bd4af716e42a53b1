"""Sparse decode: rules that choose which blocks of the cache a generated token attends to."""
