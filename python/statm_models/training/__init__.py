"""One trainer for every model family. A family gives it a `Task`."""
