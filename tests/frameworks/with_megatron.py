"""megatron-core's groups for tensor 2 x pipeline 2 x data 2, with expert parallelism 2."""

import torch.distributed as dist
from megatron.core import parallel_state
from probe import measure


def set_up():
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=2, pipeline_model_parallel_size=2, expert_model_parallel_size=2
    )
    state = vars(parallel_state)
    return {name: value for name, value in state.items() if isinstance(value, dist.ProcessGroup)}


def tear_down():
    """Megatron's layers need CUDA, so nothing trains. Its own tear-down must work, though."""
    parallel_state.destroy_model_parallel()
    return []


if __name__ == "__main__":
    measure(set_up, tear_down)
