"""`keepbest export`: a checkpoint's weights, as files that need no keepbest."""
