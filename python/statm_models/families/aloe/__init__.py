"""Aloe (Ding et al., 2021) as SlotFormer builds it: it answers CLEVRER's questions from slots."""
