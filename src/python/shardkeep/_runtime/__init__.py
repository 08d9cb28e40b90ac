"""Collective calls: their options, steps and reports, and the ranks' connections."""
