from batchline_lab.measure.replay import Clients  # MOVED
