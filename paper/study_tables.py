import sys, committed_tables; sys.modules[__name__] = committed_tables  # MOVED
