from batchline.runtime.batch import CascadeLayout as CascadeLayout  # MOVED
