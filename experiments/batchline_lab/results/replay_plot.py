from batchline_lab.results.plots.timelines import ReplaySample  # MOVED
from batchline_lab.results.plots.timelines import draw_replay  # MOVED
