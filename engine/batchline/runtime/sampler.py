from batchline.runtime.sampling.sampler import sample as sample  # MOVED
