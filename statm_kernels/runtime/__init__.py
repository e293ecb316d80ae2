"""What the ops share: the choice of backend, registration, caches, the launcher and argument checks."""
