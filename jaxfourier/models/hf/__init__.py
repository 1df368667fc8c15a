"""Reads Hugging Face models without PyTorch. Each model family has one file in `families`."""
