"""What a sweep leaves behind: files, tables, plots and W&B runs."""
