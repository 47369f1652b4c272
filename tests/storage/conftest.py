import pytest

from outsize.storage import files, transfer


@pytest.fixture
def transfers(monkeypatch):
    """The bytes moved by each positioned read or write."""
    counts = []

    def counted(call):
        return lambda *arguments: counts.append(call(*arguments)) or counts[-1]

    for module in (files, transfer):
        for name in ("read_at", "write_at"):
            monkeypatch.setattr(module, name, counted(getattr(module, name)))
    return counts
