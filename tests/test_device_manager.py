import pytest

import npu_async as npu

MASK = {"ASCEND_RT_VISIBLE_DEVICES": "2,5,7"}


async def test_assigned_ids_become_positions_among_the_visible_devices(cluster):
    async with cluster(2, env=MASK) as opened:
        rank = opened.ranks[1]
        assert rank.device_manager().get_devices() == [1]
        assert rank.device_manager([7, "2"]).get_devices() == [2, 0]
        assert rank.device_manager([]).get_devices() == [0]
        with pytest.raises(RuntimeError, match=r"set incorrectly: it gives 2,5,7, .* NPU 1"):
            rank.device_manager([1]).get_devices()
        with pytest.raises(TypeError, match="not the string"):
            rank.device_manager("25")


async def test_devices_and_streams(cluster):
    async with cluster(2, env=MASK) as opened:
        other, rank = opened.ranks
        manager = rank.device_manager()
        assert (manager.is_available(), manager.supports_stream()) == (True, True)
        manager.set_device(1)
        with pytest.raises(RuntimeError, match="error code is 107001"):
            manager.set_device(5)
        with pytest.raises(npu.InputError, match="this one's is npu:1"):
            manager.create_stream(0)
        stream = manager.create_stream(1)
        with manager.get_stream_context(stream):
            assert manager.get_current_stream() == rank.stream == stream
        assert manager.get_current_stream() == rank.device.default_stream != stream
        with pytest.raises(ValueError, match="a stream of this rank"):
            manager.get_stream_context(other.stream)
    assert not manager.is_available()
