"""The training step of one run: its batches, forward pass, loss and update."""
