"""Real videos with true masks: the layouts of DAVIS, YouTube-VOS and YouTube-VIS."""
