"""SlotFormer's SAVi for CLEVRER (Wu et al., 2023), with or without STATM: the model whose slots are stored."""
