"""Feeds a log to sinks. The follower, ``tracker replay`` and ``tracker sync`` share this code."""
