"""The initial token embedding, and the edits that a study can make to it."""
