"""Finding and starting the Prefect and MLflow servers."""
