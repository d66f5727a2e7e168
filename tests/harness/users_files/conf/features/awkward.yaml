"=1+1": {_target_: torch.nn.Identity}
"../x": {_target_: torch.nn.Tanh}
"a|b <b>": {_target_: my_parts.Squares}
"${x} $\\x$": {_target_: torch.nn.ReLU}
