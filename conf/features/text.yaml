# Centred sentence embeddings. A table's other columns, if it has any, join them and compete.
text:
  _target_: torchbandits.features.text_maps
  models: [sentence-transformers/all-MiniLM-L6-v2]  # names on the Hugging Face hub, or folders
  prefix: null  # null is "query: " for e5 models, and nothing for the rest
  batch_size: 64
  cache: true
  device: ${device}
  seed: ${seed}
