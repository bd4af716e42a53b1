from batchline.runtime.executor import open_drafter as open_drafter  # MOVED
from batchline.runtime.executor import warm_up as warm_up  # MOVED
