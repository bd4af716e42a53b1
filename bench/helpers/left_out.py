from batchline_lab.simulation.validation.left_out import LeftOutError as LeftOutError  # MOVED
