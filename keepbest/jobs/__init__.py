"""The flow's side of a Ray job: describing it, starting its driver, and hearing from it. Imports no torch."""
