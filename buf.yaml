version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
  # XLA chose these names.
  ignore:
    - proto/xla
breaking:
  use:
    - FILE
