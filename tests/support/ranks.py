"""What tests hand to other ranks, which must be able to import it."""


def capture_nothing(forward):
    """Stand in for a graph: like one, the result sees only the static buffers."""
    return forward
