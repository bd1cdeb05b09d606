"""PyTorch models of the families that transformers lacks. Running a model never imports them."""
