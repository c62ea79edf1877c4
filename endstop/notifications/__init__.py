"""Telling an operator's receivers of what runs have asked, and how they ended."""
