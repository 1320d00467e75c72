"""`make gpu-check`: the tests and the measurements that need a GPU."""
