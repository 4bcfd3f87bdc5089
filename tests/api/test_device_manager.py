import pytest

import npu_async as npu

MASK = {"ASCEND_RT_VISIBLE_DEVICES": "2,5,7"}


async def test_assigned_ids_become_positions_among_the_visible_devices(cluster):
    async with cluster(2, env=MASK) as opened:
        rank = opened.ranks[1]
        assert rank.device_manager().get_devices() == [1]
        assert rank.device_manager([7, "2"]).get_devices() == [2, 0]
        assert rank.device_manager([]).get_devices() == [1]
        with pytest.raises(
            RuntimeError, match=r"NPU 1 is not among the visible 2,5,7; .* set incorrectly"
        ):
            rank.device_manager([1]).get_devices()
        with pytest.raises(TypeError, match="a list of physical ids"):
            rank.device_manager("25")


async def test_devices_and_streams(cluster):
    async with cluster(2, env=MASK) as opened:
        other, rank = opened.ranks
        manager = rank.device_manager()
        assert manager.is_available() is True
        assert manager.supports_stream() is True
        for own in (manager.get_devices()[0], "npu:1", "npu", -1, rank.device):
            manager.set_device(device=own)
        with pytest.raises(TypeError, match="not 'cuda:1'"):
            manager.set_device("cuda:1")
        with pytest.raises(RuntimeError, match="error code is 107001"):
            manager.set_device(5)
        with pytest.raises(npu.InputError, match="this one's is npu:1"):
            manager.create_stream(0)
        stream = manager.create_stream(1)
        with manager.get_stream_context(stream), manager.get_stream_context(None):
            assert manager.get_current_stream() == rank.stream == stream
        assert manager.get_current_stream() == rank.device.default_stream != stream
        with pytest.raises(ValueError, match="a stream of this rank"):
            manager.get_stream_context(other.stream)
    assert not manager.is_available()
