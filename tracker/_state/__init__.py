"""The values of a running script: finding, comparing, saving and restoring them."""
