import pytest

from keras_demon import registry
from tests.keras_demon.reference import COMPARABLE_SOAP


@pytest.fixture(autouse=True)
def comparable_soap(monkeypatch):
    """For look-ups by name. The classes keep their defaults."""
    for name in ("soap", "demon-soap"):
        monkeypatch.setitem(registry._BY_NAME, name, (registry.class_of(name), COMPARABLE_SOAP))
