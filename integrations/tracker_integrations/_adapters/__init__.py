"""What the adapters for W&B, TensorBoard, MLflow and Accelerate share."""
