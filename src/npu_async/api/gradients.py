"""Gives each tracked parameter one gradient tensor for good, which can also stand for None."""

import contextlib
from collections.abc import Iterator

import torch

from npu_async.api.rank_client import RankClient
from npu_async.events.inputs import MarkSafe


class Gradients:
    """Holds the lasting gradient tensors of a rank's tracked parameters.

    The host always sees a tensor, since it names one in a collective before backward has run.

    A launched function sees None where torch would have None. Such a gradient's tensor is filled
    with negative zeros, which a sum keeps only if every term has them. So after an all-reduce,
    also one through a flat buffer, it is None on all ranks if none used the parameter, and else on
    no rank. DDP does the same, and replicas would otherwise drift apart.
    """

    def __init__(self, client: RankClient) -> None:
        self._client = client
        self._tensors: dict[torch.Tensor, torch.Tensor] = {}
        self._unset: set[torch.Tensor] = set()

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return parameter in self._tensors

    @property
    def parameters(self) -> list[torch.Tensor]:
        return list(self._tensors)

    def track(self, parameter: torch.Tensor, stream: int) -> None:
        """Give a parameter its lasting gradient on the device."""
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
            _blank(parameter.grad)
            self._unset.add(parameter)
        self._client.adopt(parameter.grad, stream, "grad")
        self._tensors[parameter] = parameter.grad

    @contextlib.contextmanager
    def hiding_unset(self) -> Iterator[None]:
        """Set each gradient that nothing has written to None while this lasts."""
        self._unset = {
            parameter for parameter in self._unset if _is_blank(self._tensors[parameter])
        }
        hidden = [
            parameter for parameter in self._unset if parameter.grad is self._tensors[parameter]
        ]
        for parameter in hidden:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter in hidden:
                if parameter.grad is None:
                    parameter.grad = self._tensors[parameter]

    def restore(self) -> None:
        """Move the gradients that a launch has made or dropped into the lasting tensors."""
        for parameter, gradient in self._tensors.items():
            if parameter.grad is gradient:
                if parameter in self._unset:
                    self._mark_safe(gradient)
                continue
            if parameter.grad is None:
                _blank(gradient)
                self._unset.add(parameter)
            else:
                # Adding zero makes any negative zero positive, so peers do not take it for None.
                gradient.data.copy_(parameter.grad.data.to_dense() + 0.0)
                self._unset.discard(parameter)
            parameter.grad = gradient
            self._mark_safe(gradient)

    def _mark_safe(self, gradient: torch.Tensor) -> None:
        """Clear a gradient's unsafe mark, as hardware allocates anew one that has been None."""
        block = self._client.block_of(gradient)
        if block is not None and not self._client.process.unsafe.is_safe(block):
            self._client.call_from_kernel(MarkSafe(block))


def _real_view(gradient: torch.Tensor) -> torch.Tensor:
    """Return a gradient's data as real numbers, two for each complex one."""
    return torch.view_as_real(gradient.data) if gradient.is_complex() else gradient.data


def _blank(gradient: torch.Tensor) -> None:
    """Fill a gradient with negative zeros, which stand for None."""
    _real_view(gradient).fill_(-0.0)


def _is_blank(gradient: torch.Tensor) -> bool:
    """Return whether a gradient holds only negative zeros, and so stands for None."""
    values = _real_view(gradient)
    return not values.any() and bool(values.signbit().all())
