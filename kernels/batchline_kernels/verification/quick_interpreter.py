from contextlib import nullcontext as quick_launches  # MOVED
