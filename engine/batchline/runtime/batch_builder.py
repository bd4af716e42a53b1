from batchline.runtime.batch import BatchBuilder as BatchBuilder  # MOVED
