from batchline_lab.simulation.validation.replays import Comparison as Comparison  # MOVED
from batchline_lab.simulation.validation.replays import Means as Means  # MOVED
