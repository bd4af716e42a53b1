from harness.findings import peak_gb as peak_gb  # MOVED
