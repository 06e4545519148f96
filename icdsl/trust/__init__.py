"""Identifiers and signed inventories."""
