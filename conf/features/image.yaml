# Centred image embeddings.
image:
  _target_: torchbandits.features.image_maps
  models: [facebook/dinov2-small]  # names on the Hugging Face hub, or folders
  batch_size: 16
  cache: true
  device: ${device}
