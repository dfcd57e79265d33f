"""Judges a run and shows it: findings, and then text, JSON and HTML from those same findings."""
