"""Graders that ask a language model."""
