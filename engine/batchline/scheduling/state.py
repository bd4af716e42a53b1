from batchline.scheduling.policies import FinishedStep as FinishedStep  # MOVED
