"""Feeding a log to sinks: the follower, replay and sync share this code."""
