"""The pieces that a script is put together from."""

from dataclasses import dataclass
from enum import StrEnum


class Outcome(StrEnum):
    EXACT = "exact"
    REFUSED = "refused"
    MARKED = "marked"
    WRONG = "wrong in silence"
    FALSE_ALARM = "falsely alarmed"
    #: The result is right, but a step could have been compared and none was.
    UNCHECKED = "left unchecked"
    ERROR = "error"


@dataclass(frozen=True)
class Part:
    """One trait of a script, as the lines that it adds at each place.

    ``$name`` is a variable that outlives its place, which a trainer class keeps as ``self.name``.
    A batch is ``x``, of four rows and four columns, and an epoch has five of them. ``OPTIMIZER`` is
    the optimizer's class with its options, and ``COUNTER``, ``WEIGHT`` and ``TIMING`` are drawn names.
    """

    name: str
    #: Two parts that share one of these words do not go in one script.
    claims: str = ""
    #: What a resume may come to, besides being exact.
    excuses: tuple[Outcome, ...] = ()

    # Lines, in the order in which they run.
    definitions: str = ""
    model_init: str = ""
    model_forward: str = ""
    setup: str = ""
    after_optimizer: str = ""
    after_attach: str = ""
    before_stage: str = ""
    before_epoch: str = ""
    fetch: str = ""
    before_step: str = ""
    loss: str = ""
    update: str = ""
    after_step: str = ""
    end_of_body: str = ""
    after_epoch: str = ""
    end_of_epoch: str = ""
    after_stage: str = ""
    between_stages: str = ""

    # The first part of a script that gives one of these decides it.
    loop: str = ""
    data: str = ""
    optimizer: str = ""
    parameters: str = ""

    #: Variables that are always attached, ones that sometimes are, and ones that never are.
    attach: str = ""
    may_attach: str = ""
    never_attach: str = ""
    seeded: bool = True
    #: The batches in a step, and those of an epoch that are trained on.
    accumulate: int = 1
    batches: int = 5
    #: The last epoch of each ``run.epochs`` loop. With none, there is one long ``run.steps``.
    stages: tuple[int, ...] = (4,)
    #: What ``run.epochs`` is given in the first stage, if a ``break`` ends that.
    epochs: int = 0
