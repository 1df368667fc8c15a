"""Analyses of the Fourier spectra of embeddings and logits."""
