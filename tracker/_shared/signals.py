"""The signals with which a person or a scheduler ends a job."""

import signal

#: submitit, and so Hydra's SLURM launcher, announces the time limit with SIGUSR2.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
