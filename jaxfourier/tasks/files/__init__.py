"""Problems from the user's own files: reading them, splitting them and checking them."""
