from batchline.scheduling.hooks import policy_of as policy_of  # MOVED
from batchline.scheduling.hooks import BUILT_IN as BUILT_IN  # MOVED
