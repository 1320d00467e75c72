"""Moving state between live torch objects and the store. Knows nothing of Ray, Prefect or MLflow."""
