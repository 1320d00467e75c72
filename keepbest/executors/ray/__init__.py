"""Workers of a Ray TorchTrainer. Knows nothing of Prefect or MLflow."""
