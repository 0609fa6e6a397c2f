"""Many processes as one job: sharding, signals, failures and Slurm."""
