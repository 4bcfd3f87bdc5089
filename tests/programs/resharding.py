"""A sharded checkpoint, saved by four ranks and loaded by two."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel import batch, mlp
from rank_kit import RANK, join, main, raises, say
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map_only

import torch_npu


def sharded(group):
    model = fully_shard(mlp(), mesh=DeviceMesh.from_group(group, "npu"))
    return model, torch.optim.Adam(model.parameters())


def whole(state):
    """Return a state with each sharded tensor gathered on the host."""
    return tree_map_only(dist.tensor.DTensor, lambda shard: shard.full_tensor().cpu(), state)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def four_to_two(folder):
    join()
    pair = dist.new_group([0, 1])
    torch.npu.config.allow_internal_format = True
    cast = torch_npu.npu_format_cast(torch.ones(4, 3, device="npu"), 29)
    with raises("For a tensor of internal format, it's storage_offset must be 0"):
        dist.all_reduce(cast[2:])
    dist.all_reduce(cast)

    model, optimizer = sharded(dist.group.WORLD)
    model(batch(0, "npu")).square().mean().backward()
    optimizer.step()
    state = state_of(model, optimizer)
    dcp.save({**state, "cast": cast}, checkpoint_id=folder)
    saved = whole(state)
    if RANK < 2:
        model, optimizer = sharded(pair)
        state = {**state_of(model, optimizer), "cast": torch.zeros_like(cast)}
        assert not torch.equal(whole(state)["model"]["0.bias"], saved["model"]["0.bias"])
        dcp.load(state, checkpoint_id=folder, process_group=pair)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        loaded = whole(state_of(model, optimizer))
        for version in (loaded, saved):
            del version["optimizer"]["param_groups"]
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        assert state["cast"].sum().item() == 48
        assert torch_npu.get_npu_format(state["cast"]) == 29
        say("loaded")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(globals())
