"""The agent of one node: `meshkeeper launch`, and the rendezvous for plain torchrun.

The coordinator decides. The agent reports its node's state, and makes its workers match the orders
that come back. Parsing, the workers' variables, logs and stopping processes are torchrun's own.
"""
