"""TorchRec's 2-D sharding: two replicas of four ranks, two ranks a node, one submodule config."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from probe import groups_of, measure
from torchrec.distributed.comm import intra_and_cross_node_pg_2D
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.types import ShardingEnv2D


def create_process_groups():
    # DMPCollection's constructor refuses a CPU. This is the method that it calls for each config.
    collection = SimpleNamespace(_device=torch.device("cpu"))
    return DMPCollection._create_process_groups(collection, dist.get_rank(), 8, local_size=4)


def set_up():
    mesh, sharding, replica = create_process_groups()
    submodule_mesh, _, _ = create_process_groups()
    environment = ShardingEnv2D(sharding, replica, dist.group.WORLD, mesh, node_group_size=2)
    intra, cross = intra_and_cross_node_pg_2D(environment)
    meshes = {"default": mesh, "submodule": submodule_mesh}
    return {**groups_of(meshes), "intra": intra, "cross": cross}


if __name__ == "__main__":
    measure(set_up)
