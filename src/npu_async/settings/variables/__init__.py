"""Every environment variable that torch_npu or HCCL reads, and how it is read."""
