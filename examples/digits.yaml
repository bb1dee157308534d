# A small CNN on scikit-learn's 8x8 digits: tracker train examples/digits.yaml
run: runs/digits

data:
  name: digits
  valid: 0.2
  test: 0.1

model:
  name: cnn
  channels: [32, 64]
  dropout: 0.1

augment:
  shift: 0.05
  rotate: 10

recipe:
  epochs: 12
  batch_size: 64
  optimizer: adamw
  lr: 3e-3
  schedule: cosine
  warmup_epochs: 1
  linear_scaling: no

plugins:
  - console
  - tensorboard
  - stats
  - checkpoint
  - plots
  - summaries: {every_epochs: 2}
  - early_stop: {patience: 5}
