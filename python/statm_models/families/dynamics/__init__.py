"""Long-horizon prediction on stored slots, by STATM or by SlotFormer."""
