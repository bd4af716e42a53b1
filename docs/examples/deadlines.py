from batchline import Policy


class Deadlines(Policy):
    """Short prompts go first, but a request that has waited moves up."""

    def current_priority(self, request, state):
        to_compute = request.num_tokens - request.cached_tokens
        waited_s = state.now - request.arrival
        return to_compute - 1000 * waited_s

    def token_budget(self, state):
        """Small steps while anyone is decoding, and large ones when no token can be held up."""
        tokens = self.config.policy_args["tokens"]
        if any(request.is_decoding for request in state.running):
            return tokens
        return 8 * tokens

    def victim(self, running):
        return min(running, key=lambda request: request.num_computed)  # the least work is lost
