"""What the commands share: findings, timing, workloads and small models."""
