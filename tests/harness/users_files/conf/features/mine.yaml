plain:
  _target_: torch.nn.Identity
squares:
  _target_: my_parts.Squares
layer:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Linear, in_features: 2, out_features: 3}
    - {_target_: torch.nn.Tanh}
