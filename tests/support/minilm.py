import numpy as np


def padded_sentence(length=32, tokens=23):
    mask = (np.arange(length) < tokens).astype(np.int64)[None]
    ids = np.random.default_rng(0).integers(1000, 20000, (1, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
