"""MLflow and Prefect: views of the store, and the servers behind them."""
