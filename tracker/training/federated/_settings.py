"""The options of a federated run, and the ``federated:`` section of a config that holds them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tracker.training._fields import LOWER_CASE, Count, Real, Settings

MOST_CLIENTS = 1_000_000
LONGEST_NAME = 200


class Options(Settings):
    rounds: Count | None = Field(
        default=None, ge=0, description="Rounds; recipe.epochs by default."
    )
    local_epochs: Count = Field(
        default=1, ge=1, description="Passes over a client's data in a round."
    )
    clients_per_round: Count | None = Field(
        default=None, ge=1, description="How many clients are drawn for a round; all by default."
    )
    min_clients: Count = Field(
        default=1,
        ge=0,
        description="A round with fewer updates ends the run. 0 skips such a round.",
    )
    weighting: Annotated[Literal["examples", "equal"], LOWER_CASE] = Field(
        default="examples", description="What a client's update weighs in the mean."
    )
    proximal: Real = Field(default=0.0, ge=0, description="FedProx's mu; 0 is plain FedAvg.")
    secure: bool = Field(
        default=False, description="Mask the updates so that only their sum shows."
    )
    precision: Count = Field(
        default=32,
        ge=8,
        le=56,
        description="Bits after the point in secure mode; 63 less it come before.",
    )
    timeout: Real | None = Field(
        default=None,
        gt=0,
        le=1e7,
        description="Seconds a client has to answer: an hour across hosts, else no limit.",
    )
    client_metrics: bool | None = Field(
        default=None,
        description="Record each client's own means: on in one process, off across hosts.",
    )

    def check_against(self, clients: int) -> None:
        """Raises ``ValueError`` if no round could ever succeed with this many clients."""
        if clients < 1:
            raise ValueError("there are no clients; give at least one")
        drawn = self.clients_per_round or clients
        if drawn > clients:
            raise ValueError(f"clients_per_round is {drawn} with {clients} clients; lower it")
        if self.min_clients > drawn:
            raise ValueError(
                f"min_clients is {self.min_clients} but a round has {drawn} clients; lower it"
            )
        if self.secure and drawn < 2:
            raise ValueError(
                "secure aggregation needs two clients in a round, since the sum of one update is "
                "that update; add a client or turn secure off"
            )


def check_name(name: object) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME:
        raise ValueError(
            f"a client is named {name!r:.80}; give text of 1 to {LONGEST_NAME} characters"
        )


class Federation(Options):
    """A config's ``federated:`` section."""

    clients: Count | dict[str, dict[str, Any]] = Field(
        description="How many clients share the training data, or a data source by client name."
    )
    split: Annotated[Literal["iid", "dirichlet"], LOWER_CASE] = Field(
        default="iid", description="How the training data is split among a number of clients."
    )
    alpha: Real = Field(
        default=0.5, gt=0, description="Dirichlet concentration; lower is more skewed."
    )
    aggregate: str | None = Field(
        default=None,
        description="module:callable of an aggregation rule; the weighted mean by default.",
    )

    @property
    def names(self) -> list[str]:
        if isinstance(self.clients, int):
            return [str(index) for index in range(self.clients)]
        return list(self.clients)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if isinstance(self.clients, int):
            if self.clients > MOST_CLIENTS:
                raise ValueError(f"clients is {self.clients}; the limit is {MOST_CLIENTS:,}")
        elif self.split != "iid":
            raise ValueError("these clients have their own data, so remove split")
        names = self.names
        for name in names:
            check_name(name)
        self.check_against(len(names))
        return self
