"""What Prefect shows of the store."""
