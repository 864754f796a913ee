"""Says which ranks a job is waiting for, and what it ended of.

`wait_graph` builds the graph of who waits for whom, `hangs` judges it, and `paces` finds slow
ranks. All three are pure. The graph is made of what the workers have said (`reports`) and of what
the coordinator knows itself (`known_waits`, `link_requests`). `watch` runs the searches for a
generation, and `lobby_watch` for a job that has none yet.
"""
