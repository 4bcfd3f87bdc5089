"""Has a process of a folded job play the absent ranks, as torch_npu is imported."""

import os

from npu_async.dropin import environment
from npu_async.dropin.peers.checkpoints import leave_played_ranks_out
from npu_async.dropin.peers.gloo import GlooGroups
from npu_async.dropin.peers.objects import GatheredObjects
from npu_async.dropin.peers.saved_files import watch_saved_files
from npu_async.dropin.peers.store import PlayedStore
from npu_async.dropin.peers.store_hosts import StoreHosts, refuse_other_nodes


def play_absent_ranks() -> None:
    """Patch gloo, the stores and distributed checkpoints, if the job is folded."""
    fold = environment.fold()
    if fold is None:
        if os.environ.get(environment.MAY_FOLD) == "1":
            refuse_other_nodes()
        return
    groups = GlooGroups(fold)
    groups.install()
    GatheredObjects(fold).install()
    StoreHosts(fold).install()
    if fold.has_played_ranks:
        PlayedStore(fold, groups.ranks_of).install()
        leave_played_ranks_out(fold)
        watch_saved_files(fold)
