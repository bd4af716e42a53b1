from micro.problems import HEADS as HEADS  # MOVED
