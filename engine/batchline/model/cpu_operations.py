CpuOperations = __import__("batchline.runtime.backends.cpu_backend", fromlist="_").CpuOperations  # MOVED
