# Groups that frameworks keep apart on purpose. Read from the source of torch 2.13 and 2.16,
# megatron-core 0.16.1, torchtitan 0.4.0 and TorchRec 1.8.0. A rule's name is part of its groups'
# tags, so renaming one makes saved DTensors and compile caches lose their groups.

# FSDP2 asks for this group so that reduce-scatter can overlap with all-gather.
- {name: torch-fsdp-reduce-scatter, group_desc: fsdp_reduce_scatter}
# Pipelining gives each direction between two stages a group, so sends can't block each other.
- {name: torch-pipeline-edge, group_desc: pp_p2p_round_*}
# A loader over DataPipes broadcasts its seed from whichever thread iterates it. It asks for a new
# group in each epoch, uses it once and never destroys it, so one group serves all epochs. With
# persistent workers it keeps using its first.
- {name: torch-dataloader, made_by: epoch, lane: common}
- {name: torch-persistent-dataloader, site: "torch/utils/data/dataloader.py:__init__"}

# Exists only to let parameter all-gathers pass gradient reduce-scatters.
- {name: megatron-all-gather, group_desc: DATA_PARALLEL_GROUP_WITH_CP_AG}
# Gradients are reduced during the backward pass, beside context and expert traffic. These are
# also the groups that Megatron may turn SHARP on for.
- {name: megatron-gradients, group_desc: DATA_PARALLEL_GROUP_WITH_CP}
- {name: megatron-gradients, group_desc: INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP}
- {name: megatron-expert-gradients, group_desc: EXPERT_DATA_PARALLEL_GROUP}
- {name: megatron-expert-gradients, group_desc: "HIERARCHICAL_EXPERT_DATA_PARALLEL_GROUP_L?"}
# Sends stay in flight during other collectives. With two stages, the other direction uses the
# default group, and counts on this being a different one.
- {name: megatron-pipeline, group_desc: PIPELINE_MODEL_PARALLEL_GROUP}
# Token all-to-alls overlap with the tensor-parallel collectives of other layers.
- {name: megatron-experts, group_desc: EXPERT_MODEL_PARALLEL_GROUP}
# Side channels for checkpoints and the distributed optimizer, which other threads may use.
- {name: megatron-gloo, site: megatron/core/parallel_state.py, group_desc: "*_GLOO*", lane: common}
# Weight transfers match their sends by order alone.
- {name: megatron-refit, site: megatron/core/resharding/copy_services/gloo_copy_service.py}

# Asynchronous checkpoints are written by another thread.
- {name: torchtitan-checkpoint, site: "torchtitan/components/checkpointer/dcp.py:__init__"}
- {name: torchtitan-checkpoint, site: "torchtitan/experiments/torchft/checkpoint.py"}
# The generator's engine loop broadcasts its decisions while other work goes on.
- {name: torchtitan-generator, site: "torchtitan/rl/generator/generator.py:__init__"}
# Token all-to-alls overlap with FSDP's prefetch, often over the same ranks.
- {name: torchtitan-experts, site: torchtitan/distributed/*, group_desc: mesh_ep}
# The graph passes ask for second communicators for overlap.
- {name: torchtitan-overlap, site: torchtitan/experiments/graph_trainer/*, group_desc: "*_extra"}

# Metrics are gathered by a background thread.
- {name: torchrec-metrics, site: "torchrec/metrics/cpu_offloaded_metric_module.py:__init__"}

# A Gloo group over the whole world that no mesh asked for is nearly always a side channel, for
# checkpoints or monitoring. It is used from another thread, and must be able to fail alone.
- {name: side-channel, backend: gloo, members: world, made_by: hand}
