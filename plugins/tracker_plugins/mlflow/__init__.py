"""Delivers runs to MLflow: a server, a database, or an SQLite store beside the runs."""

from tracker_plugins.mlflow._sink import MlflowSink

__all__ = ["MlflowSink"]
