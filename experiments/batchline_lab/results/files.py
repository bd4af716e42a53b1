from batchline_lab.results.store import write_csv  # MOVED
