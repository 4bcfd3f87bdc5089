"""The RPC agent. PyTorch's own does the work, and is told of no device."""

from typing import Any

import torch
from torch._C import _distributed_rpc as plain


class TensorPipeAgent(plain.TensorPipeAgent):
    """Runs torch's agent with options for the CPU, and answers with the NPU's options."""

    def __init__(self, store: Any, name: str, rank: int, size: int | None, options: Any) -> None:
        on_cpu = torch.distributed.rpc.TensorPipeRpcBackendOptions(
            num_worker_threads=options.num_worker_threads,
            rpc_timeout=options.rpc_timeout,
            init_method=options.init_method,
            # The default one between local processes spins, and the clock would never skip.
            _transports=options._transports or ["uv"],
            _channels=options._channels,
        )
        super().__init__(store, name, rank, size, on_cpu, {}, [])
        self._options = options

    def _get_backend_options(self) -> Any:
        return self._options

    def _get_device_map(self, dst: plain.WorkerInfo) -> Any:
        return self._options.device_maps.get(dst.name, {})
