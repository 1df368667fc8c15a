"""What all analyses share: their prompts, their results, and the table that lists them."""
