# A folder with a subfolder of images for each class: each class is an arm.
_target_: torchbandits.environments.Images
path: ???
exclusive: false  # tell the policy that exactly one arm is right
shuffle: true  # false shows the rows in their own order
