"""The ways of writing numbers as tokens. Each is one `NumberEncoding` class."""
