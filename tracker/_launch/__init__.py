"""Starting a job again after a failure, on one machine or through SLURM."""
