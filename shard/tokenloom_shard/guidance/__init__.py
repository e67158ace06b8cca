"""What steers a sequence's logits from outside the model: grammars, and the operator's own processors."""
