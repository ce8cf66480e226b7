"""Grouping shapes without labels."""
