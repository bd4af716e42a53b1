from batchline.runtime.device import Download as Download  # MOVED
from batchline.runtime.device import upload as upload  # MOVED
