"""BERT and the encoders that follow it."""

from dataclasses import replace

from tokenloom_shard.checkpoint.family import Classifier, Family, TensorNames, Values

BERT = Family(
    defaults={
        "hidden_act": "gelu",
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "is_decoder": False,
        "layer_norm_eps": None,
        "position_embedding_type": None,
        "relative_attention_num_buckets": None,
    },
    dense_mlp="gelu",
    names=TensorNames(
        layers="encoder.layer",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_out="attention.output.dense",
        mixer_norm="attention.output.LayerNorm",
        up=("intermediate.dense",),
        down="output.dense",
        mlp_norm="output.LayerNorm",
    ),
    classifier=Classifier(hidden="pooler.dense", output="classifier"),
    is_encoder=True,
)

ROBERTA = replace(
    BERT,
    defaults={**BERT.defaults, "pad_token_id": 1},
    classifier=Classifier(hidden="classifier.dense", output="classifier.out_proj"),
)

MPNET = replace(
    BERT,
    defaults={**BERT.defaults, "type_vocab_size": 0},
    mixers={"full_attention": "relative_bias_attention"},
    names=replace(
        BERT.names,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        mixer_norm="attention.LayerNorm",
    ),
    classifier=ROBERTA.classifier,
)

_DISTILBERT_RENAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
}

DISTILBERT = replace(
    BERT,
    defaults={**BERT.defaults, "type_vocab_size": 0, **dict.fromkeys(_DISTILBERT_RENAMES)},
    renames=_DISTILBERT_RENAMES,
    names=TensorNames(
        layers="transformer.layer",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        mixer_norm="sa_layer_norm",
        up=("ffn.lin1",),
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    classifier=Classifier(hidden="pre_classifier", activation="relu", output="classifier"),
)

FAMILIES: dict[str, Family] = {
    "bert": BERT,
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], ROBERTA),
    "mpnet": MPNET,
    "distilbert": DISTILBERT,
}

WITH_MEDIA_ENCODERS: dict[str, Values] = {}
