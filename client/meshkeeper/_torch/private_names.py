"""Every private name of torch that Meshkeeper uses, and the check that torch still has them.

torch may rename a private name in any release. Unchecked, that would show as an AttributeError
hours into a run, perhaps only in a recovery. So the names are looked up once, at the start.

To use another one, write it as usual anywhere in `_torch/`, and add its full path to a list below.
tests/test_private_names.py reads the source, and fails on a private name that is not listed, that
is used outside `_torch/`, or that is listed and no longer used.
"""

from __future__ import annotations

import inspect
from functools import reduce

import torch

from meshkeeper_proto.errors import MeshkeeperError

_C10D = "torch.distributed.distributed_c10d"
_MESH = "torch.distributed.device_mesh"
_DCP = "torch.distributed.checkpoint"
_HELPER = f"{_DCP}._async_process_executor"
_FRAMES = "torch._C._dynamo.eval_frame"

GROUP_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")
"""The dictionaries of torch's `_world` that have an entry for each group."""

# Checked when the client is imported.
CLIENT = (
    f"{_C10D}._abort_process_group",
    f"{_C10D}._get_default_group",
    f"{_C10D}._get_default_store",
    f"{_C10D}._get_default_timeout",
    f"{_C10D}._get_split_source",
    f"{_C10D}._new_process_group_helper",
    f"{_C10D}._register_process_group",
    f"{_C10D}._resolve_process_group",
    f"{_C10D}._unregister_process_group",
    "torch._C._distributed_c10d._dump_fr_trace_json",
    f"{_C10D}._update_default_pg",
    f"{_C10D}._world.default_pg",
    f"{_C10D}._world.group_count",
    f"{_C10D}._world.pg_coalesce_state",
    f"{_C10D}._world.tags_to_pg",
    *(f"{_C10D}._world.{table}" for table in GROUP_TABLES),
    f"{_MESH}._mesh_resources",
    f"{_MESH}.DeviceMesh._flatten",
    f"{_MESH}.DeviceMesh._init_process_groups",
    f"{_MESH}.DeviceMesh._setup_world_group_and_device",
    f"{_FRAMES}._FrameAction.SKIP",
    f"{_FRAMES}._FrameExecStrategy",
    f"{_FRAMES}.set_code_exec_strategy",
    "torch._C._distributed_c10d._dump_fr_trace_json",
    "torch.distributed.Backend._plugins",
    "torch.distributed.ProcessGroup._device_types",
    "torch.distributed.ProcessGroup._end_coalescing",
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.ProcessGroup._get_sequence_number_for_group",
    "torch.distributed.ProcessGroup._set_group_name",
    "torch.distributed.ProcessGroupGloo._Options._devices",
    "torch.distributed.ProcessGroupGloo._Options._timeout",
    "torch.distributed.Work._get_op_type",
    "torch.distributed.Work._source_rank",
    "torch.distributed.c10d_logger._get_msg_dict",
    "torch.nn.parallel.DistributedDataParallel._pre_forward",
    "torch.nn.parallel.DistributedDataParallel._remove_autograd_hooks",
    "torch.ops._c10d_functional.wait_tensor.default._op_dk",
)

# Checked when an audit or sharing starts.
INTERCEPTION = (
    f"{_C10D}._check_valid_timeout",
    f"{_C10D}._new_group_with_tag",
    f"{_C10D}._set_pg_timeout",
    f"{_C10D}.split_group",
    "torch._C._current_graph_task_id",
    "torch._C._dispatch_get_all_op_names",
    "torch._C._dispatch_keyset_full_after",
    "torch.distributed.ProcessGroup._get_backend_name",
    "torch.distributed.ProcessGroup._register_backend",
    "torch.distributed.ProcessGroup._set_default_backend",
    "torch.distributed.ProcessGroup._set_group_desc",
    "torch.ops.c10d.allreduce_.default._handle.redispatch_boxed",
    "torch.ops.c10d.allreduce_.default._schema.arguments",
)

# Checked once the client has made a default group, and the program has imported the package.
CHECKPOINTS = (
    f"{_DCP}._async_thread_executor._ThreadBasedAsyncCheckpointExecutor.execute_save",
    f"{_DCP}.filesystem._FileSystemWriter.finish",
    f"{_DCP}.filesystem._FileSystemWriter.prepare_global_plan",
    f"{_DCP}.filesystem._write_item",
    f"{_DCP}.state_dict_saver._save_state_dict",
    f"{_DCP}.utils._DistWrapper.gather_object",
    f"{_HELPER}._AsyncCheckpointProcess._checkpointing_subprocess",
    f"{_HELPER}._CHECKPOINT_PROCESS",
    f"{_HELPER}._ProcessBasedAsyncCheckpointExecutor._execute_save_impl",
    f"{_DCP}.SavePlanner._cached_all_plans",
    f"{_DCP}.SavePlanner._cached_final_save_plan",
    f"{_DCP}.SavePlanner._cached_global_plan",
    f"{_DCP}.SavePlanner._cached_metadata",
    f"{_DCP}.SavePlanner._cached_save_plan",
)

# Only some releases or builds have these, so the code that uses one must cope without it.
OPTIONAL = (
    # Builds with NCCL.
    "torch._C._distributed_c10d._dump_nccl_trace_json",
    "torch._C._cuda_hasPrimaryContext",
    "torch.distributed.ProcessGroupNCCL._group_end",
    "torch.distributed.ProcessGroupNCCL._is_initialized",
    "torch._C._distributed_c10d._dump_nccl_trace_json",
    # Only if the program has imported it.
    "torch.distributed._symmetric_memory._group_name_to_workspace_tensor",
    "torch._dynamo.config.accumulated_recompile_limit",
    "torch._dynamo.convert_frame.input_codes",
    "torch._dynamo.distributed._COMPILE_PG",
    "torch._dynamo.distributed._GUARD_PG",
    "torch._dynamo.eval_frame._debug_get_cache_entry_list",
    "torch._functorch.config._sync_decision_cross_ranks",
    "torch._inductor.distributed_autotune._AUTOTUNE_PG",
    # Imported with DTensor.
    "torch.distributed.tensor._random._rng_tracker",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    # Later releases than 2.9.
    "torch.distributed.elastic.agent.server.SimpleElasticAgent._shutdown_timeout",
    f"{_MESH}.DeviceMesh._concatenate",
    f"{_MESH}.DeviceMesh._get_root_mesh",
    f"{_MESH}.DeviceMesh._stable_hash",
    f"{_C10D}._create_nccl_process_group",
    f"{_C10D}._nccl2_device",
    f"{_C10D}._use_torchcomms_enabled",
    f"{_C10D}._world.pg_flight_recorder_hooks",
    "torch.distributed.Backend._ensure_backend_registered",
    f"{_MESH}.DeviceMesh._pg_registry",
    "torch.distributed.tensor.debug._clear_sharding_prop_cache",
    "torch.ops._c10d_functional.batch_p2p_ops",
    "torch.ops._c10d_functional.irecv",
    "torch.ops._c10d_functional.isend",
    # What 2.9 has instead.
    f"{_MESH}._mesh_resources.flatten_name_to_root_dims",
    f"{_MESH}._mesh_resources.get_root_mesh",
    f"{_MESH}._mesh_resources.root_to_flatten_mapping",
    "torch.distributed.tensor.DTensor._op_dispatcher.sharding_propagator",
    # Operators that are only given a plainer name, if they exist.
    "torch.ops.c10d._allgather_base_",
    "torch.ops.c10d._reduce_scatter_base_",
)

# Keywords, and attributes that we set on an instance, can't be looked up. For these, a test checks
# that the source of the module still has the word.
IN_SOURCE = (
    f"{_MESH}._dim_group_names",
    f"{_MESH}._init_backend",
    f"{_HELPER}._save_process",
    "accelerate.state._shared_state",
    "torch._dynamo.eval_frame._torchdynamo_disable",
    "torch._inductor.codecache.FxGraphHashDetails",
    "torch.nn.parallel.distributed._accum_grad_hooks",
)


def require(names: tuple[str, ...]) -> None:
    """Fail clearly unless torch has all of these."""
    if not torch.distributed.is_available():
        raise MeshkeeperError(f"torch {torch.__version__} was built without torch.distributed")
    for name in names:
        try:
            reduce(getattr, name.split(".")[1:], torch)
        except AttributeError:
            raise _unsupported(f"which has no {name}") from None


def check_interception() -> None:
    require(CLIENT + INTERCEPTION)
    c10d = torch.distributed.distributed_c10d
    # Otherwise an audit would quietly find nothing.
    if "_new_group_with_tag" not in inspect.unwrap(c10d.new_group).__code__.co_names:
        raise _unsupported("whose new_group doesn't call _new_group_with_tag")


def _unsupported(why: str) -> MeshkeeperError:
    return MeshkeeperError(
        f"this release of Meshkeeper can't work with torch {torch.__version__}, {why}. It needs "
        "torch 2.9 or later; if torch is newer than Meshkeeper, upgrade Meshkeeper."
    )
