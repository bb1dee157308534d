# The digits, dealt to six clients: tracker train examples/federated.yaml
# With masked updates: add federated.secure=true run=runs/federated-secure
run: runs/federated

data: digits

model:
  name: cnn
  channels: [16, 32]

recipe:
  batch_size: 32
  optimizer: sgd
  lr: 0.02

federated:
  clients: 6
  split: dirichlet  # Each client has more of some digits than of others. Or: iid.
  alpha: 1.0
  rounds: 10
  local_epochs: 1
  secure: false

plugins: [console, tensorboard, stats, checkpoint, plots]
