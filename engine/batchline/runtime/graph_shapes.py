from batchline.runtime.graphs.shapes import GraphShapes as GraphShapes  # MOVED
