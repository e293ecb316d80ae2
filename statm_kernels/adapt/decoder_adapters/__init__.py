"""An adapter for each kind of decoder whose `forward` is the host's own. `sequential.py` takes the others."""
