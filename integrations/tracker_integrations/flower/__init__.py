"""Tracks a Flower app of your own, and provides the apps that ``tracker flower`` writes."""

from tracker_integrations.flower._apps import client_app, server_app
from tracker_integrations.flower._tracking import timed, track

__all__ = ["client_app", "server_app", "timed", "track"]
