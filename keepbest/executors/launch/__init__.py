"""Getting a job to a driver, as a child process or a Ray Job, and hearing back."""
