from batchline.scheduling.scheduler import PendingPlan as Draft  # MOVED
