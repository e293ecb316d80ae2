"""An object that shows whether loading a pickle ran its code."""

import os


class MakesFolder:
    """Unpickling this creates the folder at `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
