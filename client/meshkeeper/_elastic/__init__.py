"""`MeshClient.attempts`: the loop that goes on after a failure, and the state that it carries.

loop        the attempts, one after another, and the recoveries between them
attempt     one of them: `with`, `commit` and `restore`
causes      whether an exception comes from a peer's failure or from a bug
votes       how all ranks agree on something, without the coordinator
tree        the small groups over which they do
copies      the commits that a worker holds, and when it may let one go
snapshot    a state as bytes in host memory, and back
state_dicts `Stateful` objects, and the state dicts of optimizers
entries     the parts of a state, their checksums, and which of them differ
replicas    how replicas compare their states, and who keeps a rank's own entries
restoring   how each rank's state is put together again
positions   where a rank, and so its shard, lies in a mesh
handover    who sends which copy to whom
warm_up     what a spare does before it is needed
"""
