"""Names for the runs that the user has given no folder."""

import os
from random import SystemRandom

_QUALITIES = """
    amber ancient autumn bold brave breezy bright calm cheerful clever coral cosmic crimson curious
    daring dusty eager early electric fancy fluffy frosty gentle giant golden graceful happy hidden
    honest humble indigo jolly kind lively loyal lucky lunar mellow mighty misty modest nimble noble
    olive patient polar proud purple quiet rapid rocky rustic sandy silver sleepy smooth solar steady
    sunny swift tidy velvet wild young
"""
_THINGS = """
    acorn anchor badger bamboo beacon bison cactus camel canyon cedar cheetah cobra comet condor
    cricket dolphin dragon eagle falcon ferret forest gecko glacier harbor heron island jaguar koala
    lagoon lantern lemur lobster lotus magpie maple meadow narwhal ocean orchid otter panda parrot
    pebble penguin puffin rabbit raven river robin salmon sparrow spruce summit thistle tiger toucan
    tulip turtle valley volcano walnut walrus willow zebra
"""


def new_name() -> str:
    """Returns a name such as ``brave-otter-417``, which no folder under ``runs`` has."""
    draw = (
        SystemRandom()
    )  # scripts seed the global generator, and must get the same numbers from it
    while True:
        words = "-".join(draw.choice(each.split()) for each in (_QUALITIES, _THINGS))
        name = f"{words}-{draw.randrange(100, 1000)}"
        if not os.path.lexists(os.path.join("runs", name)):
            return name
