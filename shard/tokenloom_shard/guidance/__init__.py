"""What steers a sequence's logits from outside the model: grammars, thinking budgets and logit processors."""
