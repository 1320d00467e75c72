"""The Ray side of a job: a driver process, and the workers that it starts. Knows nothing of Prefect or MLflow."""
