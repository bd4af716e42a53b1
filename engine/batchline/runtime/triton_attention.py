__import__("sys").modules[__name__] = __import__("batchline.runtime.backends.triton_backend", fromlist="_")  # MOVED
