"""Looking after a store: what takes the room, removing, mending, copying, labelling and comparing runs."""
