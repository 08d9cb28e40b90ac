"""Nested state as the engine's keys, and back."""
