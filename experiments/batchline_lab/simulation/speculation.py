from batchline_lab.simulation.executor import Speculation as Speculation  # MOVED
