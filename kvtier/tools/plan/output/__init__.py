"""Turns a finished plan into text, an HTML report, JSON and a settings file."""
