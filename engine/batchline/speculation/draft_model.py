from batchline.speculation.drafters import ModelDrafter as ModelDrafter  # MOVED
from batchline.speculation.drafters import require_same_vocabulary as require_same_vocabulary  # MOVED
