"""The families of Hugging Face models. Each has a file with its config and its weight keys."""
