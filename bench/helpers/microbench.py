from harness.timing import Ceilings as Ceilings  # MOVED
from harness.timing import measure_ceilings as measure_ceilings  # MOVED
