# What `tracker demo` trains.
data: digits
model: {name: cnn, channels: [16, 32]}
recipe: {epochs: 12, optimizer: adamw, lr: 5e-3, schedule: cosine, warmup_epochs: 1}
plugins: [console, tensorboard, stats, checkpoint, mlflow, plots, summaries: {every_epochs: 3}]
