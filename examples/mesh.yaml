name: example
dims:
  - {name: dp, size: -1} # whatever the world size leaves
  - {name: tp, size: 2}
