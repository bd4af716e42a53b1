TritonOperations = __import__("batchline.runtime.backends.triton_backend", fromlist="_").TritonOperations  # MOVED
