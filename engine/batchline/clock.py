from batchline.engine import Clock as Clock  # MOVED
from batchline.engine import VirtualClock as VirtualClock  # MOVED
from batchline.engine import WallClock as WallClock  # MOVED
