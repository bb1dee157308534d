"""Finds, filters and draws runs, for the terminal and for DataFrames."""
