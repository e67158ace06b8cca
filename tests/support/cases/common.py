"""Changes to a tiny config that the cases of several makers share."""

STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
WINDOW = {"sliding_window": 40, "pad_token_id": 0}


def rope(rope_type, **values):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0} | values}
