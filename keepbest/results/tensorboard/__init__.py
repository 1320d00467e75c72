"""TensorBoard, as a view of the store."""
