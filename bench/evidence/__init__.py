"""Evidence that needs no GPU: compiled loops, traced traffic and the host's operations."""
