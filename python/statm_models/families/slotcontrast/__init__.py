"""SlotContrast (Manasyan et al., 2025): slots on a frozen ViT's features, kept consistent by a contrastive loss."""
