"""STEVE (Singh et al., 2022), and STATM-STEVE. L is the tokens of a frame, and V those of the vocabulary."""
