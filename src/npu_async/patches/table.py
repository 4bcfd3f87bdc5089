"""The table of patches, by the time from which they are in place. docs/patches.md shows it.

Kernels are not listed. They are registered with torch's dispatcher, from the op table.
"""

from npu_async.patches.fold_rows import FOLD_ROWS
from npu_async.patches.row import How, Patch, When, members
from npu_async.patches.torch_npu_rows import TORCH_NPU_ROWS
from npu_async.patches.transfer_rows import TRANSFER_ROWS

_HOOKS_OF_MODULES = "torch.nn.modules.module"
_HOOKS_OF_OPTIMIZERS = "torch.optim.optimizer"

_NODE_START = (
    Patch(
        How.SET,
        "os:environ sys:path",
        "Puts the emulated torch_npu and CANN on the paths, and the job's clock in `LD_PRELOAD`.",
    ),
    Patch(
        How.REBIND,
        members("libc", "clock_gettime gettimeofday time"),
        "Adds the skipped time to the clocks of Python and its standard library.",
    ),
    Patch(
        How.REBIND,
        members("libc", "sem_timedwait pthread_cond_timedwait clock_nanosleep nanosleep")
        + members("libc", "poll epoll_wait select setitimer alarm"),
        "Lets a skip end Python's timed waits, and the `nanosleep` of other programs.",
    ),
    Patch(How.REBIND, "libc:sem_clockwait", "Does the same for locks.", only_in="glibc from 2.30"),
    Patch(
        How.REBIND,
        members("libc", "stat64 lstat64 fstat64 __xstat64 __lxstat64 __fxstat64"),
        "Shifts the times of files, or after a skip every heartbeat file would look stale.",
        only_in="glibc from 2.33 for the first three, and before it for the others",
    ),
    Patch(How.REBIND, "libc:dlopen", "Rebinds each native module that Python loads later."),
    Patch(
        How.REBIND,
        "libc:poll libstdc++:_ZNSt6chrono3_V212steady_clock3nowEv",
        "Lets a skip end a wait of torch's store.",
    ),
    Patch(
        How.SET,
        "signal:SIGURG faulthandler:register",
        "Takes two signals: one ends a wait after a skip, and one dumps the threads' stacks.",
    ),
    Patch(How.REPLACE, "threading:Thread.start", "Notes the thread's name for those stacks."),
    Patch(How.REPLACE, "sys:excepthook", "Tells the job of an exception before torch_npu can."),
    Patch(How.CALL, "os:register_at_fork", "Keeps a forked child off its parent's files."),
)

_DEVICE = (
    Patch(
        How.CALL,
        """
        torch.utils:rename_privateuse1_backend torch:_register_device_module
        torch.utils:generate_methods_for_privateuse1_backend
        torch.utils.checkpoint:DefaultDeviceType.set_device_type sys:modules.update
        """,
        "Makes `npu` a device, with `torch.npu`, its submodules and the `.npu()` methods.",
        in_torch_npu=True,
        also_changes="""
            torch:npu torch.utils.backend_registration:_privateuse1_backend_name
            torch.utils.checkpoint:DefaultDeviceType._default_device_type torch.nn:Module.npu
            torch.nn.utils.rnn:PackedSequence.npu torch.nn.utils.rnn:PackedSequence.is_npu
            torch.storage:_StorageBase.npu torch.storage:_StorageBase.is_npu torch:TypedStorage.npu
            torch:TypedStorage.is_npu torch:Tensor.npu torch:Tensor.is_npu
            torch._C._autograd:DeviceType.* torch._C._profiler:ProfilerActivity.*
        """,
    ),
    Patch(
        How.CALL,
        "torch.nn.parameter:UninitializedTensorMixin._allowed_methods.append",
        "Lets a lazy module move to the NPU.",
        in_torch_npu=True,
    ),
    Patch(How.ADD, "torch.version:cann", "Gives CANN's version.", in_torch_npu=True),
    Patch(
        How.ADD,
        members("torch", "ops.npu.* ops.atb.* ops._C_ascend.*"),
        "Gives an operator that is not emulated a stand-in.",
    ),
    Patch(
        How.ADD,
        members("torch._C", "_scatter _gather _broadcast_coalesced"),
        "Says that `nn.DataParallel` is not emulated, where a build for the CPU lacks these.",
    ),
    Patch(
        How.CALL,
        "sys:meta_path.append",
        "Lets the submodules of torch_npu that are not emulated be imported.",
    ),
    Patch(
        How.CALL,
        "sys:meta_path.insert",
        "Serves the emulated form of a compiled module that links to CANN.",
    ),
    Patch(
        How.CALL,
        "wrapt:register_post_import_hook",
        "Puts off a patch until its module is imported, which spares the import.",
        also_changes="sys:meta_path",
    ),
    Patch(
        How.REPLACE,
        "torch:Tensor.__repr__",
        "Prints a tensor that has an internal format from a copy on the host.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch._tensor_str:_Formatter.__init__",
        "Formats on the host, since the formatter's cast to float64 would warn.",
    ),
    Patch(
        How.REPLACE,
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__",
        "Starts and synchronizes the device before a loader starts its workers.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch:_TorchCompileInductorWrapper.__call__",
        "Runs a compiled graph of NPU tensors op by op.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.nn.attention.flex_attention:_validate_device",
        "Accepts any type of device, but no mix of an NPU with another.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.utils.cpp_extension:_jit_compile",
        "Serves an emulated CANN extension where it would be compiled.",
    ),
    Patch(
        How.CALL,
        "triton.backends:backends.update",
        "Gives triton-ascend a driver for the emulated device.",
    ),
    Patch(
        How.REPLACE,
        "triton.compiler:compile",
        "Has triton-ascend's kernels interpreted, as launches on their stream.",
    ),
    Patch(
        How.REPLACE,
        "torch.utils._triton:has_triton",
        "Lets `torch.compile` trace the launch of such a kernel.",
        in_torch_npu=True,
    ),
)

_DISTRIBUTED = (
    Patch(
        How.CALL,
        """
        torch.distributed:Backend.register_backend
        torch.distributed.rpc.backend_registry:register_backend
        """,
        "Registers the `hccl` and `NPU_TENSORPIPE` backends.",
        in_torch_npu=True,
        also_changes="""
            torch.distributed:Backend.HCCL torch.distributed:Backend._plugins
            torch.distributed.rpc.backend_registry:BackendType
        """,
    ),
    Patch(
        How.REPLACE,
        "torch.distributed.rpc:BackendType",
        "Follows the new enum that registering an RPC backend makes.",
        in_torch_npu=True,
    ),
    Patch(
        How.ADD,
        "torch.distributed:is_hccl_available torch.distributed:reinit_process_group",
        "Adds torch_npu's own calls.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        """
        torch.distributed:gather torch.distributed.distributed_c10d:gather
        torch.distributed:ProcessGroup._get_sequence_number_for_group
        torch.distributed.nn.functional:_AllGatherBase.backward
        """,
        "Makes it work with HCCL.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState._root_pre_forward",
        "Opens FSDP2 to the NPU in torch 2.7, as torch_npu 2.7 does. Later ones need no change.",
    ),
    Patch(
        How.CALL,
        members(
            "torch.distributed.tensor:DTensor._op_dispatcher",
            "sharding_propagator.register_op_strategy _custom_op_handlers.update",
        ),
        "Gives DTensor torch_npu's sharding rules.",
        in_torch_npu=True,
    ),
)

_STORAGES = (
    Patch(
        How.REPLACE,
        "torch:UntypedStorage.cpu torch:TypedStorage._deepcopy",
        "Copies a storage with regard to its format.",
        in_torch_npu=True,
    ),
    Patch(
        How.ADD,
        members("torch:UntypedStorage", "_share_npu_ _new_shared_npu _release_ipc_counter_npu")
        + members("torch:TypedStorage", "_share_npu_ _new_shared_npu _release_ipc_counter_npu"),
        "Shares a storage between processes.",
        in_torch_npu=True,
    ),
    Patch(How.REPLACE, "torch:UntypedStorage.is_shared", "Counts an NPU's storage as shared."),
    Patch(
        How.REPLACE,
        "torch:UntypedStorage.__reduce__ torch:TypedStorage.__reduce__",
        "Pickles an NPU's storage as a zip file, since the old file format cannot hold it.",
    ),
    Patch(
        How.REPLACE,
        members("torch.multiprocessing.reductions", "reduce_tensor reduce_storage"),
        "Sends an NPU tensor to another process as a handle.",
        in_torch_npu=True,
    ),
    Patch(
        How.CALL,
        "torch.multiprocessing.reductions:init_reductions multiprocessing.reduction:register",
        "Has multiprocessing use those two, and send events.",
        in_torch_npu=True,
        also_changes="multiprocessing.reduction:ForkingPickler._extra_reducers",
    ),
    Patch(
        How.REPLACE,
        members("torch.serialization", "_save _legacy_save"),
        "Saves an NPU's storage without its padding, and refuses the old file format.",
        in_torch_npu=True,
    ),
    Patch(
        How.REPLACE,
        members("torch.serialization", "_load _legacy_load"),
        "Applies `map_location` as torch_npu does by replacing `torch.load`.",
    ),
    Patch(
        How.REPLACE,
        members("torch._utils", "get_tensor_metadata set_tensor_metadata"),
        "Keeps a tensor's format in a checkpoint. So do the async API's `save` and `load`.",
    ),
    Patch(
        How.CALL,
        "torch.serialization:add_safe_globals",
        "Lets `weights_only` load the tensors of old checkpoints.",
        in_torch_npu=True,
        also_changes="torch._weights_only_unpickler:_marked_safe_globals_set",
    ),
)

_ENDINGS = (
    Patch(
        How.REPLACE,
        "sys:excepthook",
        "Turns an uncaught exception into `FORCE STOP` after a stop, and logs it.",
        in_torch_npu=True,
    ),
    Patch(How.CALL, "atexit:register", "Synchronizes and leaves the job.", in_torch_npu=True),
    Patch(
        How.REPLACE,
        """
        threading:excepthook multiprocessing.process:BaseProcess._bootstrap
        multiprocessing.process:BaseProcess.run torch.multiprocessing.spawn:_wrap
        torch._utils:ExceptionWrapper.__init__
        """,
        "Logs the exception of a thread, a child process or a loader's worker.",
    ),
    Patch(
        How.REPLACE,
        members("torch.distributed.elastic.multiprocessing.api:SubprocessContext", "_start _close"),
        "Logs the exit of a rank that torchrun has started.",
    ),
    Patch(
        How.REPLACE,
        "torch.distributed.elastic.agent.server.local_elastic_agent:LocalElasticAgent.run",
        "Keeps torchrun's polls in real time, which spares each skip their steps.",
    ),
    Patch(
        How.CALL,
        "multiprocessing.process:_current_process._config.setdefault",
        "Gives multiprocessing the job's folder, since a killed process leaves its own behind.",
    ),
)

# These pass straight through unless the job has faults, or its result is wanted.
_CHECKS = (
    Patch(
        How.CALL,
        members(_HOOKS_OF_MODULES, "register_module_parameter_registration_hook")
        + members(_HOOKS_OF_MODULES, "register_module_buffer_registration_hook")
        + members(_HOOKS_OF_MODULES, "register_module_module_registration_hook"),
        "Finds the program's modules, for a fault's `target=` and for the checks.",
        also_changes=members(_HOOKS_OF_MODULES, "_global_parameter_registration_hooks")
        + members(_HOOKS_OF_MODULES, "_global_buffer_registration_hooks")
        + members(_HOOKS_OF_MODULES, "_global_module_registration_hooks"),
    ),
    Patch(
        How.REPLACE,
        """
        torch.nn:Module.__setstate__ torch.optim:Optimizer.__init__
        torch.optim.lr_scheduler:LRScheduler.__new__ torch.amp:GradScaler.__init__
        """,
        "Finds copies of modules, optimizers, schedulers and scalers, for which torch has no hook.",
    ),
    Patch(
        How.ADD,
        "torch.nn:Module.__del__ torch.optim:Optimizer.__del__ torch.amp:GradScaler.__del__",
        "Keeps the final state for the checks, which often dies with the main function.",
    ),
    Patch(How.REPLACE, "torch.autograd:backward", "Counts steps where there is no optimizer."),
    Patch(How.REPLACE, "torch.optim:Optimizer.zero_grad", "Tells a plan a warm-up from a step."),
    Patch(
        How.CALL,
        members(_HOOKS_OF_OPTIMIZERS, "register_optimizer_step_pre_hook")
        + members(_HOOKS_OF_OPTIMIZERS, "register_optimizer_step_post_hook"),
        "Counts steps, and reads the state around each. So does an open `Cluster`.",
        also_changes=members(_HOOKS_OF_OPTIMIZERS, "_global_optimizer_pre_hooks")
        + members(_HOOKS_OF_OPTIMIZERS, "_global_optimizer_post_hooks"),
    ),
    Patch(
        How.REPLACE,
        "torch.nn:Module._call_impl",
        "Reads the state before a forward pass. So does an open `Cluster`. A global hook would "
        "make `torch.compile` warn, and trace differently.",
    ),
    Patch(
        How.REPLACE,
        "torch.serialization:save safetensors.torch:save_file safetensors.torch:save "
        + members("torch:Tensor", "numpy tolist")
        + members("torch:UntypedStorage", "_share_fd_cpu_ _share_filename_cpu_"),
        "Follows damage out of torch, also where a module has imported the function by name. So "
        "does an open `Cluster`.",
        also_changes="torch:save",
    ),
)

_FIRST_USE = (
    Patch(
        How.SET,
        "gc:set_threshold",
        "Turns the collector off while the core runs, since a finalizer may call into it.",
    ),
    Patch(
        How.CALL,
        "gc:callbacks.append",
        "Leaves the garbage of a collection that starts on an emulator's thread to a later one.",
    ),
    Patch(
        How.REPLACE,
        members("torch.distributed.rpc.api", "_invoke_rpc_python_udf _invoke_remote_python_udf")
        + members("torch.distributed.rpc.api", "_invoke_rpc_builtin _invoke_remote_builtin")
        + members("torch.distributed.rpc.api", "_invoke_rpc_torchscript _invoke_remote_torchscript")
        + members("torch.distributed.rpc.api", "_finalize_shutdown")
        + members("torch.distributed.rpc.internal", "serialize deserialize")
        + members("torch._C._distributed_rpc:PyRRef", "__init__ local_value to_here"),
        "Carries NPU tensors as copies on the host, until the `NPU_TENSORPIPE` agent shuts down.",
    ),
    Patch(
        How.CALL,
        members(_HOOKS_OF_MODULES, "register_module_forward_pre_hook"),
        "Makes the model's next forward pass wait for `save_async`.",
        also_changes=members(_HOOKS_OF_MODULES, "_global_forward_pre_hooks"),
    ),
)

_FORKED_RANK = (
    Patch(
        How.REPLACE,
        "torch.distributed:TCPStore.__init__",
        "Reaches the launcher's store without asking a DNS server about loopback.",
    ),
    Patch(
        How.SET,
        "libc:__nss_configure_lookup",
        "Finds host names in `/etc/hosts` alone during that call.",
    ),
    Patch(
        How.ADD,
        "sys:__interactivehook__",
        "Spares a fork the teardown of preloaded modules, which would copy their pages. This and "
        "the next two also let `run` itself end sooner.",
    ),
    Patch(How.CALL, "atexit:register", "Flushes the files that those modules keep open."),
    Patch(
        How.SET,
        "libc:on_exit weakref:finalize.atexit gc:freeze",
        "Keeps exit handlers and the collector off those pages too.",
    ),
    Patch(
        How.REPLACE,
        "tempfile:tempdir",
        "Points at the job's folder while an older torch makes a folder that it may leave behind.",
    ),
    Patch(How.SET, "logging:Logger.setLevel", "Quiets the logger of torch's elastic agent."),
)

_SWEEP = (
    Patch(
        How.CALL,
        "sys:addaudithook",
        "Notes, in a sweep's first run, which variables the program changes between its imports.",
    ),
    Patch(
        How.REPLACE,
        "os:_Environ.__getitem__ sys:argv",
        "Notes what a library reads while a sweep imports it for all of its runs.",
    ),
)

_RACE_CHECK = (
    Patch(
        How.REPLACE,
        members("torch:Tensor", "numpy tolist"),
        "Notes a read of host memory that is no op.",
    ),
    Patch(
        How.CALL,
        "torch.serialization:register_package",
        "Notes the reads of `torch.save`, which asks each package whether a storage is its own.",
        also_changes="torch.serialization:_package_registry",
    ),
    Patch(How.CALL, "sys:settrace", "Finds the line that changes a buffer during its upload."),
)

_SHAPES_ONLY = (
    Patch(How.REPLACE, members("torch:Tensor", "numpy tolist"), "Logs the read of a stand-in."),
    Patch(
        How.REPLACE,
        "torch:Tensor.__reduce_ex__",
        "In a job with faults, puts a tensor's damage and the step that made it in its pickle.",
    ),
    Patch(How.ADD, "torch:Tensor._npu_async_origin", "Takes them from the pickle again."),
    Patch(
        How.REPLACE,
        "time:sleep threading:Event.wait",
        "In a job with faults, notes how long a recovery asks to wait, for its predicted times.",
    ),
    Patch(
        How.SET,
        "torch:UntypedStorage torch._subclasses.fake_tensor:log.filters",
        "Gives large host storages pages that cost nothing until they are written, and silences "
        "torch's fake tensors while they work for the emulator.",
    ),
    Patch(
        How.REPLACE,
        members("torch:UntypedStorage", "_write_file _set_from_file")
        + members("numpy.lib.format", "write_array read_array open_memmap")
        + "safetensors:safe_open safetensors.torch:save_file",
        "Saves no bytes of a tensor that has no values, and loads none of a large one.",
    ),
    Patch(
        How.SET,
        "libc:ptrace libc:prctl",
        "Has a tracer redirect each system call that names a file, to the job's private view.",
    ),
)

_ASYNC_API = (
    Patch(
        How.CALL,
        "sys:meta_path.insert",
        "Watches for the import of torch, if a real torch_npu is installed.",
    ),
    Patch(
        How.REPLACE,
        "importlib.machinery:SourceFileLoader.exec_module",
        "Keeps that one import from loading the real torch_npu, which fails without CANN.",
    ),
    Patch(
        How.REPLACE,
        "anyio.abc:AsyncBackend.run_sync_in_worker_thread",
        "Counts calls of worker threads, so that virtual time waits for them.",
    ),
    Patch(
        How.REPLACE,
        "torch:UntypedStorage.resize_",
        "Turns on the check of each op's bounds once a storage has been shrunk.",
    ),
    Patch(
        How.CALL,
        "torch.serialization:safe_globals",
        "Lets `weights_only` load torch_npu's checkpoints, for the length of a `load`.",
    ),
    Patch(
        How.SET,
        "gc:disable",
        "Collects by a count of calls while a `Cluster` is open, so that runs repeat.",
    ),
)

_DAMAGE = (
    Patch(
        How.CALL,
        "sys:addaudithook",
        "Finds the files that a process writes once it holds damage. It would slow each `id()`.",
    ),
    Patch(
        How.SET,
        "torch.utils._python_dispatch:_push_mode",
        "Follows damage through the async API's ops, from the time that the fault is armed. It "
        "would slow each op.",
    ),
    Patch(
        How.CALL,
        "sys:settrace",
        "Ends a killed rank of the async API that catches every exception.",
    ),
)

TABLE: dict[When, tuple[Patch, ...]] = {
    When.NODE_START: _NODE_START,
    When.TORCH_NPU_IMPORT: (
        *_DEVICE,
        *TORCH_NPU_ROWS,
        *_DISTRIBUTED,
        *_STORAGES,
        *_ENDINGS,
        *_CHECKS,
    ),
    When.FIRST_USE: _FIRST_USE,
    When.TRANSFER: TRANSFER_ROWS,
    When.FORKED_RANK: _FORKED_RANK,
    When.SWEEP: _SWEEP,
    When.RACE_CHECK: _RACE_CHECK,
    When.SHAPES_ONLY: _SHAPES_ONLY,
    When.FOLDED: FOLD_ROWS,
    When.ASYNC_API: _ASYNC_API,
    When.DAMAGE: _DAMAGE,
}
