"""Names that both ends of a Flower message use. It imports nothing, so a node starts quickly."""

#: The record in which a node says which client it is.
GREETING = "greeting"
