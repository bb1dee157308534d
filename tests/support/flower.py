"""A config with two sites, and a stand-in for the SuperLink where a test injects faults."""

import copy
import runpy

import numpy as np
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto

from support.federation import blobs
from tracker import checkpoints
from tracker._cli._flower_app import write_app
from tracker_integrations.flower._hosts import serve_config

CONFIG = """\
data: {folder}/server.npz
model: {model}
recipe: {{batch_size: 8, lr: 0.05, optimizer: sgd, schedule: cosine, device: cpu}}
federated:
  clients:
    north: {folder}/north.npz
    st.mary: {folder}/st.mary.npz
  rounds: 2
  local_epochs: 2
  proximal: 0.1
plugins: [checkpoint, stats]
"""

MODEL = """\
from torch import nn

def build(classes):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, classes))
"""


def write_sites(folder, module):
    """Returns the config. ``north`` has never seen the last class."""
    for seed, (name, size) in enumerate(
        {"server": 60, "north": 30, "st.mary": 21, "own": 13}.items()
    ):
        x, y = (each.numpy() for each in blobs(size, seed).tensors)
        np.savez(folder / f"{name}.npz", x=x, y=y % 2 if name == "north" else y)
    (folder / f"{module}.py").write_text(MODEL)
    config = folder / "sites.yaml"
    config.write_text(CONFIG.format(folder=folder, model=f"{module}:build"))
    return config


def final_weights(run_dir):
    return checkpoints.read(run_dir, "final")["model"]


class Link:
    """Delivers messages to a real ``ClientApp`` in this process, serialised as Flower does it.

    ``fault(node, message, reply)`` gives the reply to deliver, or None for silence.
    """

    def __init__(self, app, node_configs, fault=None):
        self.app, self.fault = app, fault or (lambda node, message, reply: reply)
        self.nodes, self.replies, self.sent = {}, {}, []
        for config in node_configs:
            self.connect(config)

    def connect(self, config):
        node = 2**63 + len(self.sent) * 100 + len(self.nodes)
        self.nodes[node] = Context(1, node, config, RecordDict(), {})

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        identities = []
        for message in messages:
            identity = message.metadata.__dict__["_message_id"] = str(len(self.sent))
            self.sent.append(message)
            identities.append(identity)
            context = self.nodes[message.metadata.dst_node_id]
            context.state = copy.deepcopy(context.state)
            try:
                reply = self.app(_carried(message), context)
            except Exception as error:
                reply = Message(Error(2, str(error)), reply_to=message)
            if reply := self.fault(context.node_config, message, reply):
                self.replies[identity] = _carried(reply)
        return identities

    def pull_messages(self, identities):
        return [self.replies.pop(each) for each in identities if each in self.replies]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))


def _carried(message):
    return message_from_proto(message_to_proto(message))


def run_app(config, run_dir, node_configs, *overrides, fault=None, clock=None, **run_config):
    """Writes the config's app and plays it over a ``Link``, which is returned."""
    write_app(config, [f"run={run_dir}", *overrides], config.parent / "app")
    apps = runpy.run_path(str(config.parent / "app" / "tracker_flower_app.py"))
    link = Link(apps["client"], node_configs, fault and (lambda *args: fault(link, *args)))
    if clock:
        serve_config(link, config, [f"run={run_dir}", *overrides], resume=False, clock=clock)
    else:
        apps["server"](link, Context(1, 0, {}, RecordDict(), run_config))
    return link
