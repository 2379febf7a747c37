"""Turning a table's columns into sparse features."""
