"""Code that all analyses share: their prompts, the result base class, and the registry."""
