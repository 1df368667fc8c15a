"""A file for each family of Hugging Face models: its config and its table of keys."""
