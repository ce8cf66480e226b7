"""Recognising several objects after training on one."""
