"""One trainer and one scoring loop. They know no family: a family gives them a `Task` and an `evaluate`."""
