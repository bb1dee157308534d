"""Where a script meant its MLflow runs to go: its server and its experiment."""

import os

SCHEME = "tracker:"
#: An experiment's id spells its name, so that every process can read it without a database.
_ID_PREFIX = "tracker-"


def experiment_id(name: str) -> str:
    return "0" if name == "Default" else _ID_PREFIX + name.encode(errors="replace").hex()


def experiment_name(id: str) -> str | None:
    """Returns None for an id that comes from the script's own server."""
    if id.startswith(_ID_PREFIX):
        return bytes.fromhex(id.removeprefix(_ID_PREFIX)).decode()
    return "Default" if id == "0" else None


def sink_options(uri: str | None = None, id: str | None = None) -> dict[str, str]:
    """Tells the ``mlflow`` sink where the script meant its run to go, by default from the variables."""
    uri = os.getenv("MLFLOW_TRACKING_URI", "") if uri is None else uri
    id = id or os.getenv("MLFLOW_EXPERIMENT_ID", "")
    if uri.startswith(SCHEME):
        uri = uri.partition("?server=")[2] or _uri_at_launch()
    name = (experiment_name(id) if id else os.getenv("MLFLOW_EXPERIMENT_NAME")) or ""
    options = {"uri": uri, "experiment": name, "experiment_id": "" if name else id}
    return {key: value for key, value in options.items() if value}


def _uri_at_launch() -> str:
    """``mlflow.set_tracking_uri`` overwrites the variable, which may have named the server."""
    import psutil

    try:
        uri = psutil.Process().environ().get("MLFLOW_TRACKING_URI", "")
    except psutil.Error:
        return ""
    return "" if uri.startswith(SCHEME) else uri
