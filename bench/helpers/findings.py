from harness.findings import Finding as Finding  # MOVED
from harness.findings import report as report  # MOVED
