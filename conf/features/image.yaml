# Centred image embeddings.
image:
  _target_: torchbandits.features.image_maps
  models: [facebook/dinov2-small]  # names on the Hugging Face hub, or folders
  revision: null  # a branch, a tag or a commit on the hub; null is the latest
  batch_size: 16
  cache: true
  device: ${device}
