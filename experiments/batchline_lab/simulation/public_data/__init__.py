"""Makes each file of the public data from its publisher's repository; see docs/data.md."""
