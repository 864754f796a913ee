"""The `meshkeeper.v1` API and its generated stubs. Regenerate them with `make stubs`."""
