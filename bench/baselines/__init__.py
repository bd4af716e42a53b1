"""Other libraries' attention kernels, which the microbenchmarks time beside ours."""
