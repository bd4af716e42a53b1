from batchline.scheduling import Policy


class LongestFirst(Policy):
    def priority(self, request):
        return -len(request.prompt)
