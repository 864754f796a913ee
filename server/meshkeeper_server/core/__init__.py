"""The coordinator's decisions. Events and the time go in, effects come out; there is no I/O."""
