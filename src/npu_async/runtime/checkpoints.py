"""What torch_npu adds to PyTorch's checkpoints, for both front doors."""

import contextlib
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, TypedStorage, UntypedStorage

from npu_async.device.formats import Descriptor, Format, find_format
from npu_async.errors import ErrCode, Failure
from npu_async.events import inputs
from npu_async.runtime.storages import Held, Storages

Metadata = dict[str, bool]
_NUMBERS = re.compile(r"(\d{1,18}/)*", re.ASCII)


def metadata_of(storages: Storages, tensor: Tensor) -> Metadata:
    """Return the descriptor of a tensor's storage as a checkpoint holds it.

    It is all in the keys, as PyTorch allows only bools for values.
    """
    if storages.find(storage := tensor.untyped_storage()) is None or not storage.nbytes():
        return {}
    sizes, strides, _, format = storages.held(tensor).descriptor
    lists = {"base_sizes_": sizes, "base_strides_": strides, "storage_sizes_": sizes}
    keys = [
        f"{name}/{''.join(f'{number}/' for number in numbers)}" for name, numbers in lists.items()
    ]
    keys += [f"origin_format_/{format.base.name}", f"npu_format_/{format.name}"]
    return dict.fromkeys(keys, True)


def restore(storages: Storages, tensor: Tensor, metadata: Metadata) -> None:
    """Give a loaded tensor's storage its descriptor, and cast it to its format."""
    storage = tensor.untyped_storage()
    held = storages.find(storage)
    fields = {name: value for name, _, value in (key.partition("/") for key in metadata)}
    if held is None or "npu_format_" not in fields or not storage.nbytes():
        return
    try:
        format = find_format(fields["npu_format_"])
        sizes, strides = _read_shape(fields)
    except Failure as failure:
        text = f"The checkpoint's description of an NPU storage is damaged: {failure.text}"
        raise storages.to_exception(Failure(text, ErrCode.VALUE)) from None
    saved = Descriptor(sizes, strides, tensor.dtype, format.base)
    descriptor = saved.covering(storage.nbytes())
    storages.relabel(storage, descriptor)
    loaded = held._replace(descriptor=descriptor._replace(format=format))
    storages.call(storages.about(inputs.LoadStorage, loaded))
    if format.is_internal and descriptor is saved:  # else it was saved through another dtype
        storages.cast_in_place(tensor, format)


def _read_shape(fields: dict[str, str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the sizes and strides that a checkpoint gives, or raise if they are malformed."""
    texts = [fields.get(name, "none") for name in ("base_sizes_", "base_strides_")]
    if not all(map(_NUMBERS.fullmatch, texts)) or texts[0].count("/") != texts[1].count("/"):
        raise Failure(f"its sizes are {texts[0][:80]!r} and its strides {texts[1][:80]!r}")
    sizes, strides = (tuple(map(int, text.split("/")[:-1])) for text in texts)
    return sizes, strides


def rebuild_old_layout(
    storages: Storages,
    tensor: Tensor,
    npu_storage_info: bool | int | Format,
    to_device: Callable[[Tensor], Tensor],
) -> Tensor:
    """Put a tensor from a checkpoint of an older torch_npu on the device.

    Those saved a CPU copy of each tensor, with its format or else a bool.
    """
    tensor = to_device(tensor)
    storages.call(storages.about(inputs.LoadStorage, storages.held(tensor)))
    return tensor if type(npu_storage_info) is bool else storages.cast(tensor, npu_storage_info)


@contextlib.contextmanager
def saving_pickler(
    storages: Storages, module: Any, stand_in: Callable[[UntypedStorage, Held], UntypedStorage]
) -> Iterator[Any]:
    """Yield a `pickle_module` with which `torch.save` writes `stand_in`'s bytes for a storage."""
    seen: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}

    def replaced(value: Any) -> Any:
        """Return what to pickle in place of a value: for a device's storage, its stand-in."""
        storage = value._untyped_storage if isinstance(value, TypedStorage) else value
        if not isinstance(storage, UntypedStorage) or (held := storages.find(storage)) is None:
            return value
        if storage._cdata not in seen:
            storages.call(storages.about(inputs.SaveStorage, held))
            seen[storage._cdata] = (storage, stand_in(storage, held))
        written: Any = seen[storage._cdata][1]
        if written is storage:
            return value
        if value is not storage:
            written = TypedStorage(wrap_storage=written, dtype=value.dtype, _internal=True)
        written._fake_device = f"npu:{held.device}"  # torch takes this for the location
        return written

    class Pickler(module.Pickler):  # type: ignore[misc]
        def __init_subclass__(cls) -> None:
            """Wrap `persistent_id` of torch's subclass, which alone gets to see the storages."""
            identify = cls.persistent_id
            cls.persistent_id = lambda self, value: identify(self, replaced(value))

    try:
        yield SimpleNamespace(**{**vars(module), "Pickler": Pickler})
    finally:
        seen.clear()  # a class lives until the collector runs
