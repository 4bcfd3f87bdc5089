"""What failures and restarts cost on a cluster, where no run of the emulator can tell.

Each figure is from the source above it, or is marked as an assumption. None was measured here.
"""

# MindCluster's guide (Ascend/mind-cluster 22bb3d98), for a 3B model on 8 devices.
GUIDE = "MindCluster's guide"
DETECT_SECONDS = 5.0  # an upper bound, for a fault that is reported, unlike a hang
HANDLE_SECONDS = 30.0  # an upper bound, from the detection until the job can be started again
RESTART_SECONDS = 70.0
WRITE_BYTES_PER_SECOND = 2.7e9  # of the whole job's storage
READ_BYTES_PER_SECOND = 4.8e9

# Llama 3's 419 stops in 54 days on 16,384 GPUs, from reports of its paper. No rate was found for
# a cluster of Ascend devices.
FAILURES_PER_1000_DEVICE_DAYS = 0.47

# These are assumptions, with no source.
FAILURE_RATE_FACTOR = 2.0  # A cluster's true rate may be so many times higher or lower.
SHARE_OF_HANGS = 0.1  # of all failures; only a timeout finds these
SHARE_REPAIRED_IN_PLACE = 0.5  # of all failures, in a job that recovers from a replica
