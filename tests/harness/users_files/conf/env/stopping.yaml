defaults:
  - legendre

_target_: my_parts.Stopping
