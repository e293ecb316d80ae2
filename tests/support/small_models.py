"""Config overrides that make each family small enough to test quickly."""

import statm_models

SMALL_EXTRACTOR = {
    "size": 16,
    "slots": 3,
    "dim": 8,
    "cnn_dim": 4,
    "feature_dim": 8,
    "slot_mlp_dim": 8,
    "decoder_dim": 4,
}
SMALL_DYNAMICS = {"dim": 8, "heads": 2, "mlp_dim": 8, "layers": 1}
SMALL_ALOE = {"embedding_dim": 2, "heads": 2, "mlp_dim": 16, "layers": 1, "answer_dim": 16, "dropout": 0}


SMALL_SAVI = {"size": 16, "dim": 16, "qkv_dim": 16, "mlp_dim": 8, "decoder_dim": 4, "encoder_layers": ((8, 3, 2),)}

SMALL_STEVE = {"size": 32, "slots": 5, "dim": 24, "slot_mlp_dim": 20, "cnn_dim": 8, "model_dim": 16}
SMALL_STEVE |= {"vocabulary": 19, "decoder_blocks": 2, "decoder_heads": 2}

# With a backbone from `backbones.tiny_vit`.
SMALL_SLOTCONTRAST = {"size": 32, "slots": 3, "dim": 16, "mlp_dim": 16, "decoder_dims": (16, 16)}

SMALL_STKET = {
    "feature_dim": 12,
    "union_channels": 2,
    "part_dim": 8,
    "embedding_dim": 4,
    "mask_channels": (2, 3),
    "classifier_dims": (4, 8),
    "knowledge_dims": (5, 6),
    "ffn_dim": 24,
    "dropout": 0.0,
}


def save_small_savi(path, **changes):
    """Write a checkpoint of an untrained small SAVi, and return its path."""
    statm_models.save(statm_models.create("statm_savi_tiny", **SMALL_SAVI | changes), path)
    return path
