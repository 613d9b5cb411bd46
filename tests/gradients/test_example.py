import pytest


@pytest.mark.thorough
def test_the_network_learns_the_digits():
    pytest.importorskip("sklearn")
    from examples.digits import train

    assert train(epochs=4) > 0.95
