"""The built-in step functions, besides the recipe's own default."""

from typing import Any

#: What ``recipe.step`` may be called in a config, and what the recipe is given for it. Runs record
#: that path in their config, so a function that moved would make their resume see a change.
STEPS = {"classification": None, "regression": f"{__name__}:regression"}


def regression(model: Any, batch: Any) -> dict[str, Any]:
    """Mean squared error as the loss, and the mean absolute error."""
    inputs, target = batch
    output = model(inputs).reshape(target.shape)
    error = output.float() - target
    loss, mae = error.square().mean(), error.abs().mean()
    return {"loss": loss, "mae": mae, "output": output, "target": target}
