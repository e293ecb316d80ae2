"""What the ops share: their mechanism, the choice of backend, caches, the launcher and argument checks."""
