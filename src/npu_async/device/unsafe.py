"""Unsafe marks, and the check that makes ops refuse marked tensors."""

from collections.abc import Iterable

from npu_async.device.allocator import Allocator
from npu_async.errors import ErrCode, Failure


class UnsafeMarks:
    def __init__(self, allocator: Allocator) -> None:
        self.check_enabled = False
        self._allocator = allocator

    def is_safe(self, block: int | None) -> bool:
        tenant = self._allocator.tenant(block)
        return tenant is None or not tenant.unsafe

    def can_refuse(self) -> bool:
        return self.check_enabled and any(tenant.unsafe for tenant in self._allocator.tenants())

    def mark_all(self) -> None:
        for tenant in self._allocator.tenants():
            tenant.unsafe = True

    def mark_safe(self, block: int | None) -> None:
        if tenant := self._allocator.tenant(block):
            tenant.unsafe = False

    def check(self, blocks: Iterable[int | None]) -> None:
        if self.check_enabled and not all(map(self.is_safe, blocks)):
            raise Failure("There is unsafe data in the input tensor.", ErrCode.VALUE)
