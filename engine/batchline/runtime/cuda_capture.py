from batchline.runtime.graphs.runner import CudaCapture as CudaCapture  # MOVED
