from evidence.sync_removal import remove_each as remove_each  # MOVED
