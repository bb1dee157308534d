"""Generated training scripts, each run straight through and then stopped and resumed.

``python -m benchmarks._scripts --help`` says how to try a range of seeds.
"""
