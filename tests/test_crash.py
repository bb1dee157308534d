import pytest

from benchmarks import crash


@pytest.mark.parametrize("faulty", [False, True], ids=["direct", "through a faulty proxy"])
def test_a_run_killed_at_random_moments_equals_an_uninterrupted_one(mlflow_uri, faulty):
    result = crash.run(kills=6, seed=int(faulty), faulty=faulty, uri=mlflow_uri)
    assert [name for name, held in result["checks"].items() if not held] == []
    assert result["points"] > 100
    assert bool(result["faults injected"]) == faulty
