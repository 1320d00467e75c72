"""Process groups, DDP and FSDP."""
