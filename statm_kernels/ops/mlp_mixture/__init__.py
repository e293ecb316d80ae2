"""An MLP on every pair of slot and position, whose outputs a softmax over slots mixes."""
