# The digits that the network of experiment=layers was not trained on.
defaults:
  - digits
  - _self_

held_out: true
