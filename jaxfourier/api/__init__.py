"""The public functions of the library, which are built from the other packages."""
