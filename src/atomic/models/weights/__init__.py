"""What a family writes its weight map in: how a checkpoint becomes keys and tensors."""
