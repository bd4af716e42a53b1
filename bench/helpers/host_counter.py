from evidence.meta_device import Counts as Counts  # MOVED
from evidence.meta_device import MetaDevice as MetaDevice  # MOVED
from evidence.meta_device import counting as counting  # MOVED
