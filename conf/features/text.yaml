# Centred sentence embeddings. A table's other columns, if it has any, join them and compete.
text:
  _target_: torchbandits.features.text_maps
  models: [sentence-transformers/all-MiniLM-L6-v2]  # names on the Hugging Face hub, or folders
  prefix: null  # null is the model's own prompt, or "query: " for e5 models
  revision: null  # a branch, a tag or a commit on the hub; null is the latest
  batch_size: 64
  cache: true
  device: ${device}
  seed: ${seed}
