# Written by tracker. Editing this file does not change the run.
lr: 0.5
trainable_parameters: 0
