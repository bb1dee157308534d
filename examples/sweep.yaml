# tracker sweep examples/sweep.yaml --jobs 2
train: digits.yaml
method: tpe
trials: 12
pruner: median
parameters:
  recipe.lr: {low: 1e-4, high: 1e-1, log: true}
  recipe.batch_size: [32, 64, 128]
