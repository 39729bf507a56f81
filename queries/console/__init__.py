"""Runs SQL that the user wrote."""
