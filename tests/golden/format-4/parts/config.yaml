# Written by tracker. Editing this file does not change the run.
trainable_parameters: 0
