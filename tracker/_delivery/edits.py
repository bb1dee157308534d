"""Tells an attempt that was only edited afterwards from one that another has replaced."""

from tracker._log.format import Header, decode, encode
from tracker._log.metadata import RunMetadata
from tracker._remote import layout
from tracker._remote.layout import Claim
from tracker._remote.store import Store
from tracker.events import Config, End, Start


def only_edits_follow(store: Store, own: Claim, current: Claim) -> bool:
    """Whether ``current`` goes on from ``own``, and no attempt since has trained or rewound."""
    if current.attempt <= own.attempt or not current.follows(own):
        return False
    chains = layout.segments(store)
    for number in range(own.attempt + 1, current.attempt + 1):
        seal = (current.seals or {}).get(number)
        if seal and not seal.size:
            continue
        start = _start_of(store, chains.get(number, []))
        # An attempt that has sent nothing yet may be about to train.
        if start is None or not start.edit:
            return False
    return True


def _start_of(store: Store, chain: list[layout.Segment]) -> Start | None:
    lines = b"".join(store.read(each.key) or b"" for each in chain[:2]).split(b"\n", 2)
    try:
        return event if isinstance(event := decode(lines[1]), Start) else None
    except (IndexError, ValueError):
        return None


def closing_edit(claim: Claim, own: RunMetadata, edited: RunMetadata, died: End) -> bytes:
    """Returns the log of an edit that restates the config and the end, as every edit does.

    The edits before it restated what they could see. ``own`` is the run without them.
    """
    end, run_id = own.end or died, own.start.run_id if own.start else ""
    later = list(dict.fromkeys([*own.later_config, *edited.later_config]))
    lines = [
        Header(run_id=run_id, attempt=claim.attempt),
        Start(step=end.step, time=claim.time, run_id=run_id, attempt=claim.attempt, edit=True),
        Config(step=end.step, time=claim.time, values=own.config | edited.config, later=later),
        end,
    ]
    return b"".join(map(encode, lines))
