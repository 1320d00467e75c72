"""What a command will do: from its arguments to a job's spec, and from the job's result to its answer. No torch."""
